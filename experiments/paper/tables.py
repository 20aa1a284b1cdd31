"""The paper's tables beside ours, and what we report beyond them. Every entry is text."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from experiments.paper.records import CELL, SCALES, Results

Cell = tuple[str, str, int]
NOT_RUN, NOT_PUBLISHED = "not run", "none"
ABLATIONS = ("baseline", "baseline+consistency", "baseline+ensembling", "ucvme")
RECIPE = ["scale", "labels", "method", "variant"]
PAPER_WEIGHT, RESAMPLES = 10, 10_000


def _spread(values: pd.Series, digits: int = 2) -> str:
    if values.isna().all():
        return NOT_RUN
    deviation = f" ± {values.std():.{digits}f}" if len(values) > 1 else ""
    return f"{values.mean():.{digits}f}{deviation}"


def _published(printed: pd.DataFrame) -> dict[str, str]:
    columns = {"Published MAE": ("mae", 2), "Published R², %": ("r2_percent", 1)}
    return {
        title: f"{printed[name].item():.{digits}f} ± {printed[name + '_std'].item():.{digits}f}"
        if len(printed)
        else NOT_PUBLISHED
        for title, (name, digits) in columns.items()
    }


def _ours(runs: pd.DataFrame, scale: str) -> dict[str, str]:
    return {
        f"Our MAE, {scale} scale": _spread(runs["test.mae"]),
        f"Our R², %, {scale} scale": _spread(100 * runs["test.r2"], 1),
        f"Seeds, {scale} scale": str(len(runs)),
    }


def _side_by_side(results: Results, cells: Sequence[Cell]) -> pd.DataFrame:
    rows = []
    for cell in cells:
        row = {"Labels": f"{cell[2]:,}", "Method": cell[0]} | _published(results.printed(*cell))
        for scale in SCALES:
            row |= _ours(results.runs(scale, *cell), scale)
        rows.append(row)
    return pd.DataFrame(rows)


def comparison(results: Results) -> pd.DataFrame:
    """Tables 1 and 4: the paper's methods by label count, and any other that we have run."""
    ours = results.ours[results.ours["scale"].isin(SCALES)]
    cells = pd.concat([results.published[CELL], ours[CELL]]).drop_duplicates()
    cells = cells[(cells["variant"] == "") & ~cells["method"].isin(ABLATIONS[1:3])]
    return _side_by_side(results, cells.sort_values("labels", kind="stable").to_numpy().tolist())


def ablation(results: Results, labels: int) -> pd.DataFrame:
    """Table 2."""
    return _side_by_side(results, [(method, "", labels) for method in ABLATIONS])


def weight_sweep(results: Results, labels: int) -> pd.DataFrame:
    """Tables S1 and S2. A recipe's own weight has no variant, and differs between scales."""
    only_weight = r"(unlabeled_weight=[\d.]+)?"
    ours = results.ours.query("method == 'ucvme' and labels == @labels and scale in @SCALES")
    ours = ours[ours["variant"].astype(str).str.fullmatch(only_weight)]
    our_weight = ours.get("config.unlabeled_weight", pd.Series(dtype=float))
    published = results.published.query("method == 'ucvme' and labels == @labels")
    their_weight = published["variant"].str.extract(r"=(\d+)")[0].astype(float).fillna(PAPER_WEIGHT)
    rows = []
    for weight in sorted({*our_weight, *their_weight}):
        row = {"Unlabelled weight": f"{weight:g}"} | _published(published[their_weight == weight])
        for scale in SCALES:
            runs = ours[(our_weight == weight) & (ours["scale"] == scale)]
            row |= _ours(runs.drop_duplicates("seed"), scale)
        rows.append(row)
    return pd.DataFrame(rows)


def paired_interval(differences: np.ndarray) -> np.ndarray:
    """A 95% interval for the mean of [seeds, blocks] differences, resampling both."""
    rng, (seeds, blocks) = np.random.default_rng(0), differences.shape
    by_seed, by_block = (rng.multinomial(n, [1 / n] * n, RESAMPLES) / n for n in (seeds, blocks))
    return np.quantile(((by_seed @ differences) * by_block).sum(1), [0.025, 0.975])


def _gap(runs: pd.DataFrame, reference: pd.DataFrame) -> str:
    pairs = runs.merge(reference, on="seed", suffixes=("", " of UCVME"))
    if pairs.empty:
        return NOT_RUN
    own, other = (np.stack(pairs[f"test_block_mae{end}"]) for end in ("", " of UCVME"))
    low, high = paired_interval(own - other)
    mean = (pairs["test.mae"] - pairs["test.mae of UCVME"]).mean()
    return f"{mean:+.2f} ({low:+.2f} to {high:+.2f})"


def beyond_the_paper(results: Results, labels: int) -> pd.DataFrame:
    """For each method: NLL, coverage, seconds, and its test MAE less UCVME's."""
    ours = results.ours.query("variant == '' and labels == @labels and scale in @SCALES")
    rows = []
    for (scale, method), runs in ours.groupby(["scale", "method"]):
        gap = "" if method == "ucvme" else _gap(runs, results.runs(scale, "ucvme", "", labels))
        row = {"Scale": scale, "Method": method, "Seeds": str(len(runs))}
        row |= {"Validation MAE": _spread(runs["val.mae"]), "Test MAE": _spread(runs["test.mae"])}
        if "test_without_twins.mae" in runs and runs["test_without_twins.mae"].notna().any():
            row["Without twins"] = _spread(runs["test_without_twins.mae"])
        row |= {"Less UCVME's (95% interval)": gap, "NLL": _spread(runs["test.nll"], 3)}
        row["90% coverage"] = f"{runs['test.coverage'].mean():.1%}"
        row["Training, s"] = f"{runs['seconds'].mean():.0f}"
        rows.append(((scale, runs["test.mae"].mean()), row))
    return pd.DataFrame(row for _, row in sorted(rows, key=lambda pair: pair[0]))


def own_recipes(results: Results) -> pd.DataFrame:
    """The tested runs that reproduce nothing, each variant against the recipe that it changes."""
    ours = results.ours.query("scale not in @SCALES")
    columns = {
        "Validation MAE": ("val.mae", 2),
        "Test MAE": ("test.mae", 2),
        "Test R²": ("test.r2", 3),
        "MAE without twins": ("test_without_twins.mae", 2),
        "R² without twins": ("test_without_twins.r2", 3),
        "MAE of one network": ("test_one_network.mae", 2),
        "90% coverage": ("test.coverage", 3),
        "Training, s": ("seconds", 0),
    }
    gaps = [
        _gap(runs, results.runs(scale, method, "", labels)) if variant else ""
        for (scale, labels, method, variant), runs in ours.groupby(RECIPE)
    ]
    return _by_cell(ours, columns).assign(**{"Less the recipe's (95% interval)": gaps})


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
    columns = {
        "MAE": ("val.mae", 3),
        "R²": ("val.r2", 3),
        "NLL": ("val.nll", 3),
        "Training, s": ("seconds", 0),
    }
    return _by_cell(results.ours, columns)


def _by_cell(ours: pd.DataFrame, columns: dict[str, tuple[str, int]]) -> pd.DataFrame:
    rows = []
    for (scale, labels, method, variant), runs in ours.groupby(RECIPE):
        row = {"Scale": scale, "Labels": f"{labels:,}", "Method": f"{method} {variant}".strip()}
        row["Seeds"] = str(len(runs))
        rows.append(row | {k: _spread(runs[name], digits) for k, (name, digits) in columns.items()})
    return pd.DataFrame(rows)
