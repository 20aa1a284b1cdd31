"""One self-contained HTML page for a run. It holds names and numbers, and no input itself."""

import base64
import io
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ucvme.files import write_text
from ucvme.inference.calibration import Calibration
from ucvme.inference.model import Model
from ucvme.reporting import plots
from ucvme.reporting.account import account

HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body {font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem}
img {max-width: 100%} table {border-collapse: collapse; margin: .5rem 0; border: 0}
th, td {padding: .2rem .8rem; text-align: right; border: 0; border-bottom: 1px solid #ddd;
overflow-wrap: anywhere}
</style>"""
SCORES = {
    "n": "Rows",
    "mae": "MAE",
    "rmse": "RMSE",
    "r2": "R²",
    "nll": "NLL",
    "coverage": "90% coverage",
    "interval_width": "Interval width",
}


def _table(frame: pd.DataFrame) -> str:
    return frame.to_html(index=False, na_rep="", float_format="{:.4g}".format, escape=True)


def _image(figure: Figure, description: str) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    data = base64.b64encode(buffer.getvalue()).decode()
    return f'<img alt="{description}" src="data:image/png;base64,{data}">'


def _target_section(
    name: str, rows: pd.DataFrame, scores: dict[str, Any], calibration: Calibration
) -> str:
    figure = Figure((11, 3.4), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    plots.predicted_against_true(left, rows, "Predicted against true", name[:30])
    # Calibration rows are covered by construction, so other rows are the test where there are any.
    others = rows[rows["purpose"] == "selection"]
    plots.coverage_curve(middle, others if len(others) else rows, calibration)
    plots.error_by_uncertainty(right, rows)
    note = (
        f"The coverage plot is of the {len(others)} rows that did not calibrate."
        if len(others)
        else "These rows also calibrated the intervals; ucvme evaluate checks them on new rows."
    )
    errors = (rows["label"] - rows["prediction"]).abs()
    worst = rows.loc[errors.nlargest(15).index, ["name", "label", "prediction", "lower", "upper"]]
    return (
        f"<h2>{escape(name)}, on held-out rows</h2>"
        + _table(pd.DataFrame([{title: scores[key] for key, title in SCORES.items()}]))
        + _image(figure, "Predictions, coverage and error by uncertainty")
        + f"<p>{note}</p><h3>Largest errors</h3>{_table(worst)}"
    )


def _training_section(history: pd.DataFrame, result: dict[str, Any]) -> str:
    scores = [name for name in ("val_mae", "val_rmse") if name in history]
    terms = [name for name in history if name not in ("step", "seconds", "val_seconds", *scores)]
    figure = Figure((11, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    plots.learning_curves(left, history, terms, "Loss terms, unweighted")
    if scores:
        plots.learning_curves(right, history, scores, "Validation error")
    else:
        right.set_axis_off()
    kept = f"<p>The weights are those of step {step}.</p>" if (step := result.get("best_step")) else ""
    return "<h2>Training</h2>" + _image(figure, "Learning curves") + kept


def write_report(path: Path, model: Model, history: pd.DataFrame, held_out: pd.DataFrame) -> None:
    record, scores = model.record, model.record.result["val"]
    title = escape(f"{', '.join(record.columns.target)}: {record.config.method}")
    parts = [HEAD, f"<title>{title}</title><h1>{title}</h1><h2>Rows, by purpose</h2>"]
    parts.append(_table(pd.DataFrame([record.rows])))
    targets = zip(record.columns.target, model.prefixes, record.calibration, strict=True)
    for name, prefix, calibration in targets:
        own = {prefix + part: part for part in ("label", "prediction", "std", "lower", "upper")}
        rows = held_out[["name", "purpose", *own]].rename(columns=own).dropna(subset="label")
        own_scores = scores["targets"][name] if prefix else scores
        parts.append(_target_section(name, rows, own_scores, calibration))
    parts += [f"<p>{escape(line)}</p>" for line in account(record)]
    if len(history):
        parts.append(_training_section(history, record.result))
    settings = [
        {"setting": name, "value": str(getattr(record.config, name)), "from": origin}
        for name, origin in record.origins.items()
    ]
    parts.append(f"<details><summary>Settings</summary>{_table(pd.DataFrame(settings))}</details>")
    write_text(path, "\n".join(parts))
