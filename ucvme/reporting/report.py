"""One self-contained page for a fit, an evaluation or a comparison. It holds no input itself."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from ucvme.files import write_text
from ucvme.inference.calibration import Calibration
from ucvme.inference.model import DEFAULT_COVERAGE, Model
from ucvme.inference.run_folder import RunRecord
from ucvme.inference.scores import Scores, of_target
from ucvme.reporting import plots
from ucvme.reporting.account import account, rows_line
from ucvme.reporting.markup import Digits, element, figures, page, share, table

WORST = 10
INTERVAL = "95% confidence interval"
ARMS = {
    "default": "This model",
    "labels_only": "Without the unlabelled rows",
    "simple": "A simple model",
    "median": "Always the median",
}


def _result(name: str, unit: str, scores: Scores, coverage: float, rows: pd.DataFrame) -> str:
    show, groups = Digits(scores["mae"]), scores.get("per_group")
    text = f"Predictions of {name} were off by {show(scores['mae'])}{unit} on average"
    if scores["mae_interval"]:
        text += f" ({INTERVAL} {show(scores['mae_interval'])})"
    text += f", over {scores['n']:,} rows" + (f" in {groups['n']:,} groups." if groups else ".")
    if scores["baseline_mae"] is not None:
        text += f" Always guessing the median is off by {show(scores['baseline_mae'])}{unit}."
    if scores["coverage"] is not None:
        width = f"{show(scores['interval_width'])}{unit}"
        text += f" The {100 * coverage:g}% prediction intervals were {width} wide on average"
        held = f", and held {share(scores['coverage'])} of the true values."
        text += "." if _set_the_intervals(rows) else held
    return element("p", text, "lead")


def _cautions(scores: Scores) -> Iterator[str]:
    if count := scores["n_out_of_fold"]:
        which = "These rows" if count == scores["n"] else f"{count:,} of these rows"
        yield f"{which} trained the run, so each is scored by a model that was fitted without it."
    if count := scores["n_unfamiliar"]:
        yield (
            f"Rows unlike those that trained the run: {count:,}. They count in the errors, but "
            "have no prediction interval."
        )


def _scores(scores: Scores) -> str:
    show = Digits(scores["mae"])

    def column(own: Scores) -> list[str]:
        return [
            f"{own['n']:,}",
            *(show.with_interval(own, key) for key in ("mae", "rmse", "bias")),
            show(own["limits_of_agreement"]),
            Digits(1)(own["r2"]),
            show(own.get("interval_width")),
        ]

    names = ["Count", "Mean absolute error", "Root mean square error", "Bias (predicted − true)"]
    names += ["95% limits of agreement", "R²", "Mean width of a prediction interval"]
    columns = {"Each row": column(scores)}
    if "per_group" in scores:
        columns["Each group's mean"] = column(scores["per_group"])
    note = f"Brackets hold {INTERVAL}s, from resampling "
    note += "whole groups." if "per_group" in scores else "the rows."
    return table(["Score", *columns], zip(names, *columns.values(), strict=True)) + element(
        "p", note
    )


def _set_the_intervals(rows: pd.DataFrame) -> bool:
    return bool(rows["out_of_fold"].any()) or "calibration" in set(rows.get("purpose", ()))


def _figures(name: str, rows: pd.DataFrame, scores: Scores, calibration: Calibration) -> str:
    unit, limits = name[:24], scores["limits_of_agreement"] or []
    coverage = "How often prediction intervals of each level held the true value. " + (
        "Rows here also set the intervals' width, so only new rows can test it."
        if _set_the_intervals(rows)
        else "Under the line, they are too narrow."
    )
    drawings: dict[str, Any] = {
        "Each point is a row. A perfect prediction lies on the line.": partial(
            plots.predicted_against_true, rows=rows, title="Predicted against true", unit=unit
        ),
        "The solid line is the bias, and the dashed lines are the limits of agreement.": partial(
            plots.bland_altman, rows=rows, unit=unit, bias=scores["bias"], limits=limits
        ),
        coverage: partial(plots.coverage_curve, rows=rows, calibration=calibration),
        "Errors should grow where the model says that it is less sure.": partial(
            plots.error_by_uncertainty, rows=rows, unit=unit
        ),
    }
    return figures(drawings)


def _subgroups(by: dict[str, dict[str, Scores]], show: Digits) -> Iterator[str]:
    for column, parts in by.items():
        lines = [
            [
                value,
                f"{own['n']:,}",
                show.with_interval(own, "mae"),
                show(own["bias"]),
                share(own["coverage"]),
            ]
            for value, own in parts.items()
            if own["n"]
        ]
        yield table([column, "Rows", "Mean absolute error", "Bias", "Coverage"], lines)


def _worst(rows: pd.DataFrame, show: Digits) -> str:
    lines = []
    for _, row in rows.loc[
        (rows["label"] - rows["prediction"]).abs().nlargest(WORST).index
    ].iterrows():
        interval = "unfamiliar" if row["unfamiliar"] else show([row["lower"], row["upper"]])
        lines.append([row["name"], show(row["label"]), show(row["prediction"]), interval])
    return table(["Name", "True", "Predicted", "Prediction interval"], lines)


def _suspects(record: RunRecord) -> Iterator[str]:
    if suspects := record.result.get("suspect"):
        yield element("h2", "Suspect labels")
        yield element("p", "These are far from all the others, so they did not train. Check them.")
        lines = (
            [each["name"], *("" if y is None else f"{y:.12g}" for y in each["labels"])]
            for each in suspects
        )
        yield table(["Name", *record.columns.target], lines)


def _comparison(comparison: Scores) -> Iterator[str]:
    models = comparison["models"]
    show = Digits(models["default"]["mae"])
    yield element("h2", "Against other models")
    lines = (
        [ARMS[arm], show.with_interval(own, "mae"), show.with_interval(own, "difference")]
        for arm, own in models.items()
    )
    yield table(["Model", "Mean absolute error", "Worse than this model by"], lines)
    note = f"All are scored on the same rows. A difference whose {INTERVAL} holds 0 may be chance."
    yield element("p", f"{note} The simple model is {comparison['simple_model']}.")
    caption = "If the line still falls at the right, more labels should help."
    if comparison["learning_curve_model"] == "simple":
        caption += " It is the simple model's, which costs little to fit again."
    yield figures({caption: partial(plots.error_by_labels, points=comparison["learning_curve"])})


def _training(record: RunRecord, history: pd.DataFrame) -> Iterator[str]:
    yield element("h2", "How the model was made")
    origin = record.result.get("imported_from")
    first = f"It was imported from {origin}." if origin else rows_line(record)
    yield from (element("p", line) for line in [first, *account(record)])
    if len(history):
        errors = [name for name in ("val_mae", "val_rmse") if name in history]
        terms = [n for n in history if n not in ("step", "seconds", "val_seconds", *errors)]
        curves = {
            "The terms of the training loss, unweighted.": (terms, "Loss"),
            "On the rows that pick the checkpoint.": (errors, "Validation error"),
        }
        yield figures(
            {
                caption: partial(plots.learning_curves, history=history, names=names, title=title)
                for caption, (names, title) in curves.items()
                if names
            }
        )
    if step := record.result.get("best_step"):
        yield element("p", f"The weights are those of step {step}.")
    settings = ([name, getattr(record.config, name), by] for name, by in record.origins.items())
    listed = table(["Setting", "Value", "From"], settings)
    yield f'<details class="settings"><summary>Settings</summary>{listed}</details>'


def _of_target(name: str, scores: Scores) -> Scores:
    return scores["targets"][name] if "targets" in scores else scores


def write_report(
    path: Path,
    model: Model,
    history: pd.DataFrame,
    rows: pd.DataFrame,
    scores: Scores | None = None,
    coverage: float | None = None,
    comparison: Scores | None = None,
) -> None:
    """`rows` are held-out predictions beside their labels, and `scores` are theirs."""
    record, scores = model.record, scores or model.score(rows)
    opening, details = [], []
    targets = zip(record.columns.target, model.prefixes, record.calibration, strict=True)
    for name, prefix, calibration in targets:
        own = partial(_of_target, name)
        if not own(scores)["n"]:
            continue
        labeled, show = of_target(rows, prefix), Digits(own(scores)["mae"])
        unit = f" {record.columns.meanings.get(name, {}).get('unit') or ''}".rstrip()
        opening.append(_result(name, unit, own(scores), coverage or DEFAULT_COVERAGE, labeled))
        suffix = f": {name}" if prefix else ""
        details += [element("h2", "Agreement with the true values" + suffix), _scores(own(scores))]
        details.append(_figures(name, labeled, own(scores), calibration))
        if "by" in scores:
            by = {n: {v: own(s) for v, s in parts.items()} for n, parts in scores["by"].items()}
            details += [element("h2", "Subgroups" + suffix), *_subgroups(by, show)]
        details += [element("h2", "Largest errors" + suffix), _worst(labeled, show)]
    if comparison:
        opening.append(element("p", comparison["conclusion"], "lead"))
        details[:0] = _comparison(comparison)
    opening += [element("p", line) for line in _cautions(scores)]
    parts = [*opening, *details, *_suspects(record), *_training(record, history)]
    write_text(path, page(f"Predicting {', '.join(record.columns.target)}", parts))
