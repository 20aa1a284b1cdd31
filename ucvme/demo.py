"""The main job on built-in data: how far has each handwritten digit been turned?"""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ucvme.datasets.digits import write_turned_digits
from ucvme.datasets.tables import read_table
from ucvme.errors import UserError
from ucvme.fitting import fit
from ucvme.inference.run_folder import earlier_record
from ucvme.reporting.plots import predicted_against_true


def run_demo(out: str, **settings: Any) -> None:
    """`out` becomes the UCVME run. It also holds the data, the control run and the plot."""
    folder = Path(out)
    if earlier_record(folder) and not (folder / ".digits").exists():
        raise UserError(f"{folder} holds another run. Choose a new --out.")
    table = write_turned_digits(folder / ".digits")
    settings |= {"target": "angle", "encoder": "small_cnn"}
    models = {"With unlabelled images": fit(table, out=folder, **settings)}
    models["Labels only"] = fit(table, out=folder / "labels-only", unlabeled_weight=0, **settings)

    digits = read_table(table)
    test = digits.rows((digits.text("split") == "test").to_numpy())
    rows = models["Labels only"].record.rows
    print(f"{rows['labeled']} labelled digits, {rows['unlabeled']} unlabelled, {len(test)} to test")
    figure = Figure((8.5, 4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (name, model) in zip(panels, reversed(models.items()), strict=True):
        scores = model.evaluate(test)
        title = f"{name}: MAE {scores['mae']:.1f}°"
        print(f"{title}; 90% intervals cover {scores['coverage']:.0%}")
        predictions = model.predict(test).assign(label=test.numbers("angle"))
        predicted_against_true(axes, predictions, title, "angle (°)")
    figure.savefig(folder / "demo.png", dpi=110)
    print(f"Plot: {folder / 'demo.png'}\nReport: {folder / 'report.html'}\nTable: {table}")
