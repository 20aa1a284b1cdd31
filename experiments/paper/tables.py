"""The paper's tables beside ours, and what we report beyond them. Every entry is text."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from experiments.paper.records import BEST, CELL, SCALES, Results, paired_errors
from ucvme.recipes.presets import ENSEMBLE

Row = dict[str, str]
NOT_RUN, NOT_PUBLISHED = "not run", "none"
PARTS = ("baseline+consistency", "baseline+ensembling")
ABLATION = ("supervised", "rndb", "baseline", *PARTS, "ucvme")
PAPER_WEIGHT, RESAMPLES = 10, 4000
SIDE_BY_SIDE = (
    "Test split: mean ± deviation over seeds. The gap is our MAE less the published one. Only the "
    "paper scale has the paper's recipe; compare other rows within their own scale."
)
PAIRED = (
    "A difference is of mean test MAEs, at one scale. Its 95% interval is a bootstrap that draws "
    "the same test {units} for both methods, and each method's seeds. With few seeds it "
    "understates the variation between seeds, and with one it leaves that out."
)


def _spread(values: pd.Series, digits: int = 2) -> str:
    if (values := values.dropna()).empty:
        return NOT_RUN
    deviation = f" ± {values.std():.{digits}f}" if len(values) > 1 else ""
    return f"{values.mean():.{digits}f}{deviation}"


def _network(encoder: str, depth: float) -> str:
    name = encoder.partition(".")[0]
    return name if pd.isna(depth) else f"{depth:.0f} stages of {name}"


def _budget(scale: str, runs: pd.DataFrame) -> str:
    if runs.empty or runs["method"].iloc[0] == ENSEMBLE:
        return scale
    facts = runs[["config.encoder", "config.depth", "config.size", "config.steps"]].to_numpy()
    budgets = {f"{_network(*net)}, {size:.0f} px, {n:,.0f} steps" for *net, size, n in facts}
    return f"{scale} ({'; '.join(sorted(budgets))})"


def _provenance(runs: pd.DataFrame) -> Row:
    machines = {", ".join(run.dropna()) for _, run in runs[["hardware", "precision"]].iterrows()}
    return {"Seeds": str(len(runs)), "Hardware": "; ".join(sorted(machines))}


def _beside(printed: pd.DataFrame, runs: pd.DataFrame, method: str) -> Row:
    mae = r2 = NOT_PUBLISHED
    gap = ""
    for row in printed.to_dict("records"):
        whose = f" ({row['method']})" if row["method"] != method else ""
        mae = f"{row['mae']:.2f} ± {row['mae_std']:.2f}{whose}"
        r2 = f"{row['r2_percent']:.1f} ± {row['r2_percent_std']:.1f}"
        gap = f"{runs['test.mae'].mean() - row['mae']:+.2f}" if len(runs) else ""
    return {
        "Published MAE": mae,
        "Our MAE": _spread(runs["test.mae"]),
        "Gap": gap,
        "Published R², %": r2,
        "Our R², %": _spread(100 * runs["test.r2"], 1),
    }


def paired_interval(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    """A 95% interval for the difference of two means of [seeds, test units] errors."""
    rng = np.random.default_rng(0)

    def drawn(count: int) -> np.ndarray:
        return rng.multinomial(count, [1 / count] * count, RESAMPLES) / count

    differences = drawn(len(own)) @ own - drawn(len(other)) @ other
    return np.quantile((differences * drawn(own.shape[1])).sum(1), [0.025, 0.975])


def _less(runs: pd.DataFrame, reference: pd.DataFrame) -> str:
    if runs.empty or reference.empty:
        return NOT_RUN
    if runs.index.equals(reference.index):
        return ""
    own, other = np.split(paired_errors(pd.concat([runs, reference])), [len(runs)])
    low, high = paired_interval(own, other)
    mean = runs["test.mae"].mean() - reference["test.mae"].mean()
    return f"{mean:+.2f} ({low:+.2f} to {high:+.2f})"


def comparison(results: Results) -> pd.DataFrame:
    """Tables 1 and 4: every cell at the paper's scale, then those that ran at a smaller one."""
    rows = []
    for scale in SCALES:
        ours = results.ours[results.ours["scale"] == scale]
        cells = pd.concat([results.published[CELL], ours[CELL]]).drop_duplicates()
        cells = cells[(cells["variant"] == "") & ~cells["method"].isin(PARTS)]
        for method, _, labels in cells.sort_values("labels", kind="stable").to_numpy():
            runs = results.runs(scale, method, "", labels)
            if len(runs) or scale == "paper":
                row = {"Scale": _budget(scale, runs), "Labels": f"{labels:,.0f}", "Method": method}
                row |= _beside(results.printed(method, "", labels), runs, method)
                rows.append(row | _provenance(runs))
    return pd.DataFrame(rows)


def ablation(results: Results, labels: int) -> pd.DataFrame:
    """Table 2 and the supervised methods, at every scale."""
    rows = []
    for scale in SCALES:
        for method in ABLATION:
            runs = results.runs(scale, method, "", labels)
            row = {"Scale": _budget(scale, runs), "Method": method}
            row |= _beside(results.printed(method, "", labels), runs, method)
            for other in ("baseline", "ucvme"):
                row[f"Less {other}'s"] = _less(runs, results.runs(scale, other, "", labels))
            rows.append(row | _provenance(runs))
    return pd.DataFrame(rows)


def weight_sweep(results: Results, labels: int) -> pd.DataFrame:
    """Tables S1 and S2. A recipe's own weight has no variant, and differs between scales."""
    ours, published = (
        runs[(runs["method"] == "ucvme") & (runs["labels"] == labels)]
        for runs in (results.ours, results.published)
    )
    ours = ours[ours["variant"].astype(str).str.fullmatch(r"(unlabeled_weight=[\d.]+)?")]
    our_weight = ours["config.unlabeled_weight"]
    their_weight = published["variant"].str.extract(r"=(\d+)")[0].astype(float).fillna(PAPER_WEIGHT)
    rows = []
    for scale in SCALES:
        for weight in sorted({*our_weight, *their_weight}):
            runs = ours[(our_weight == weight) & (ours["scale"] == scale)].drop_duplicates("seed")
            printed = published[their_weight == weight]
            if len(runs) or (scale == "paper" and len(printed)):
                row = {"Scale": _budget(scale, runs), "Unlabelled weight": f"{weight:g}"}
                rows.append(row | _beside(printed, runs, "ucvme") | _provenance(runs))
    return pd.DataFrame(rows)


def _cells(ours: pd.DataFrame) -> Iterator[tuple[Row, pd.DataFrame]]:
    """Each cell's naming columns and its runs, the largest scale first."""
    for scale in dict.fromkeys([*SCALES, *ours["scale"]]):
        at_scale = ours[ours["scale"] == scale]
        for (labels, method, variant), runs in at_scale.groupby(["labels", "method", "variant"]):
            name = f"{method} {variant}".strip()
            yield {"Scale": _budget(scale, runs), "Labels": f"{labels:,}", "Method": name}, runs


def _scores(runs: pd.DataFrame) -> Row:
    row = {"Validation MAE": _spread(runs["val.mae"]), "Test MAE": _spread(runs["test.mae"])}
    if runs["test_without_twins.mae"].notna().any():
        row["Without twins"] = _spread(runs["test_without_twins.mae"])
    row |= {"R², %": _spread(100 * runs["test.r2"], 1), "NLL": _spread(runs["test.nll"], 3)}
    return row | {"90% coverage": f"{runs['test.coverage'].mean():.1%}"}


def methods(results: Results, labels: int) -> pd.DataFrame:
    """Each method's NLL and coverage, and its test MAE less UCVME's."""
    rows = []
    for row, runs in _cells(results.ours.query("variant == '' and labels == @labels")):
        if (scale := runs["scale"].iloc[0]) in SCALES:
            less = {"Less ucvme's": _less(runs, results.runs(scale, "ucvme", "", labels))}
            rows.append(row | _scores(runs) | less | _provenance(runs))
    return pd.DataFrame(rows)


def our_default(results: Results) -> pd.DataFrame:
    """`SCALE=best`, beside the lowest published error, with each change against the default."""
    rows = []
    for row, runs in _cells(results.ours[results.ours["scale"] == BEST]):
        labels = runs["labels"].iloc[0]
        printed = results.published[results.published["labels"] == labels].nsmallest(1, "mae")
        beside = _beside(printed, runs, "")
        row |= _scores(runs) | {name: beside[name] for name in ("Published MAE", "Gap")}
        row["Less the default's"] = _less(runs, results.runs(BEST, ENSEMBLE, "", labels))
        rows.append(row | _provenance(runs))
    return pd.DataFrame(rows)


def _by_cell(ours: pd.DataFrame, columns: dict[str, tuple[str, int]]) -> pd.DataFrame:
    return pd.DataFrame(
        row
        | {title: _spread(runs[name], digits) for title, (name, digits) in columns.items()}
        | {"Seeds": str(len(runs))}
        for row, runs in _cells(ours)
    )


def clinical(results: Results) -> pd.DataFrame:
    """What a cardiologist asks for, and the scores on many clips and on one repeated frame."""
    columns = {
        "MAE, one clip": ("test.mae", 2),
        "MAE, many clips": ("test_many_clips.mae", 2),
        "MAE, one frame repeated": ("test_one_frame.mae", 1),
        "Bias": ("test.bias", 2),
        "Lower limit": ("test.lower_limit", 1),
        "Upper limit": ("test.upper_limit", 1),
        "AUC, EF < 40": ("test.auc_under_40", 3),
        "AUC, EF < 50": ("test.auc_under_50", 3),
    }
    return _by_cell(results.ours, columns)


def validation(results: Results) -> pd.DataFrame:
    """Runs by their validation scores, on which every choice is made."""
    return _by_cell(results.ours, {"MAE": ("val.mae", 3), "NLL": ("val.nll", 3)})
