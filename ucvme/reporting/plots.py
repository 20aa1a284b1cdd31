"""Plots of one run's held-out predictions. Each draws on the axes that it is given."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from ucvme.inference.calibration import Calibration

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#777777"
MOST_POINTS = 3000


def tidy(axes: Axes, title: str, x: str, y: str) -> None:
    axes.set_title(title, loc="left", parse_math=False)
    axes.set_xlabel(x, parse_math=False)
    axes.set_ylabel(y, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)


def predicted_against_true(axes: Axes, rows: pd.DataFrame, title: str, unit: str) -> None:
    shown = rows.sample(min(len(rows), MOST_POINTS), random_state=0)
    axes.scatter(shown["label"], shown["prediction"], s=10, alpha=0.45, color=BLUE, linewidths=0)
    ends = [rows["label"].min(), rows["label"].max()]
    axes.plot(ends, ends, color=GREY, linewidth=1)
    tidy(axes, title, f"True {unit}", f"Predicted {unit}")


def bland_altman(
    axes: Axes, rows: pd.DataFrame, unit: str, bias: float, limits: list[float]
) -> None:
    shown = rows.sample(min(len(rows), MOST_POINTS), random_state=0)
    true, predicted = shown["label"], shown["prediction"]
    axes.scatter(
        (true + predicted) / 2, predicted - true, s=10, alpha=0.45, color=BLUE, linewidths=0
    )
    axes.axhline(bias, color=ORANGE, linewidth=1)
    for limit in limits:
        axes.axhline(limit, color=ORANGE, linewidth=1, linestyle="--")
    tidy(axes, "Bland–Altman", f"Mean of predicted and true {unit}", "Predicted − true")


def error_by_labels(axes: Axes, points: list[dict[str, Any]]) -> None:
    labels = [point["labels"] for point in points]
    low, high = np.transpose([point["mae_interval"] or [np.nan] * 2 for point in points])
    axes.vlines(labels, low, high, color=BLUE, alpha=0.4, linewidth=3)
    axes.plot(labels, [point["mae"] for point in points], "o-", color=BLUE)
    axes.set_xticks(labels)
    tidy(axes, "What more labels would buy", "Labelled rows", "Mean absolute error")


def coverage_curve(axes: Axes, rows: pd.DataFrame, calibration: Calibration) -> None:
    levels = [c for c in np.arange(0.05, 1, 0.05) if np.isfinite(calibration.half_width(c))]
    scores = ((rows["label"] - rows["prediction"]).abs() / rows["std"])[~rows["unfamiliar"]]
    observed = [(scores <= calibration.half_width(level)).mean() for level in levels]
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=1)
    axes.plot(levels, observed, "o-", color=BLUE, markersize=3)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    tidy(axes, "Coverage", "Level of the interval", "True values inside it")


def binned_by(values: np.ndarray, by: np.ndarray, bins: int) -> np.ndarray:
    """The mean of `values` in each of `bins` equal bins of rising `by`."""
    parts = np.array_split(values[np.argsort(by, kind="stable")], min(bins, len(values)))
    return np.array([part.mean() for part in parts])


def error_by_uncertainty(axes: Axes, rows: pd.DataFrame, unit: str) -> None:
    std, errors = rows["std"].to_numpy(), (rows["label"] - rows["prediction"]).to_numpy()
    bins = int(np.clip(len(rows) // 20, 2, 10))
    actual, stated = (np.sqrt(binned_by(x**2, std, bins)) for x in (errors, std))
    positions = np.arange(1, len(actual) + 1)
    axes.bar(positions, actual, color=BLUE, label="Actual")
    axes.plot(positions, stated, "o-", color=ORANGE, label="Expected by the model")
    axes.set_xticks(positions)
    axes.margins(y=0.25)
    axes.legend(frameon=False, loc="upper left", ncols=2)
    tidy(axes, "Error by uncertainty", "Rows, from surest to least sure", f"RMS error in {unit}")


def learning_curves(axes: Axes, history: pd.DataFrame, names: list[str], title: str) -> None:
    for name in names:
        label = name.removeprefix("val_").replace("_", " ")
        axes.plot(history["step"], history[name], "o-", markersize=3, label=label)
    axes.legend(frameon=False, fontsize="small")
    tidy(axes, title, "Step", title)
