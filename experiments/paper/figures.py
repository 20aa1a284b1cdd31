"""The paper's figures. Published and our own results never share a panel."""

from typing import Any

import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from experiments.paper.records import SCALES, Results
from ucvme.reporting.plots import BLUE, GREY, ORANGE, tidy

MARKERS = "os^vDP<>X"


def _say_not_run(axes: Axes) -> None:
    axes.text(0.5, 0.5, "Not run", ha="center", color=GREY, transform=axes.transAxes)
    axes.set(xticks=[], yticks=[])


def _seeds(runs: pd.DataFrame) -> str:
    counts = runs.groupby(["method", "labels"]).size()
    return " or ".join(map(str, sorted(set(counts)))) + " seed(s)"


def error_by_labels(results: Results, shares: dict[int, str], unit: str) -> Figure:
    """Figures 4 and 7. `shares` names the label counts; a method needs two of them to be drawn."""
    published = results.published.query("variant == '' and labels in @shares")
    ours = results.ours.query("variant == '' and labels in @shares")
    panels = {"Published": published}
    for scale in SCALES:
        runs = ours[ours["scale"] == scale].rename(columns={"test.mae": "mae"})
        runs = runs[runs.groupby("method")["labels"].transform("nunique") > 1]
        if runs.empty and scale != "paper":
            continue
        panels[f"Ours, {scale} scale" + (f", {_seeds(runs)}" if len(runs) else "")] = runs
    methods = list(dict.fromkeys(m for rows in panels.values() for m in rows["method"]))
    figure, lines = Figure((4 * len(panels) + 1, 4), layout="constrained"), {}
    for axes, (title, rows) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for method, own in rows.groupby("method"):
            curve, n = own.groupby("labels")["mae"].mean(), methods.index(method)
            style: dict[str, Any] = {"color": colormaps["tab10"](n % 10)}
            style["marker"] = MARKERS[n % len(MARKERS)]
            if method == "ucvme":
                style |= {"color": "black", "linewidth": 2.5}
            if len(curve) > 1:
                (lines[method],) = axes.plot(
                    [list(shares).index(n) for n in curve.index], curve, **style
                )
        axes.set_xticks(range(len(shares)), [f"{share}\n{n:,}" for n, share in shares.items()])
        tidy(axes, title, "Labels", f"Test MAE, {unit}")
        if rows.empty:
            _say_not_run(axes)
    figure.legend(lines.values(), lines, loc="outside right upper", frameon=False)
    return figure


def pseudo_label_quality(results: Results) -> Figure:
    """Figure 5, at the largest scale that has the data of both methods."""
    runs = results.ours.dropna(subset="pseudo_labels").query("variant == ''")
    scale = max(SCALES, key=lambda name: (runs["scale"] == name).sum())
    figure = Figure((11, 4), layout="constrained")
    colors = {"baseline": ORANGE, "baseline+consistency": BLUE}
    for moment, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        title = f"Ours, {scale} scale"
        for _, run in runs[runs["scale"] == scale].iterrows():
            bins, name = run["pseudo_labels"][moment], run["method"]
            axes.plot(bins["variance"], bins["mse"], "o-", color=colors[name], label=name)
            title = f"Ours, {scale} scale, 1 seed: step {bins['step']} of {run['config.steps']:.0f}"
        tidy(axes, title, "Mean predicted aleatoric variance, years²", "Pseudo-label MSE, years²")
        if axes.lines:
            axes.set_xscale("log")  # without consistency, a few variances are enormous
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
            axes.xaxis.set_major_formatter("{x:,.0f}")
            axes.minorticks_off()
            axes.legend(frameon=False, loc="upper left")
        else:
            _say_not_run(axes)
    return figure
