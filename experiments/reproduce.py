"""Run a grid of methods, label counts and seeds: what `make reproduce-age` and `-lvef` call."""

import argparse
import sys
from itertools import product
from pathlib import Path
from typing import Any

from experiments.cells import HERE, Cell, attempt
from experiments.datasets import camus
from experiments.estimate import estimate_seconds
from experiments.paper.records import BEST, CELL, read_published
from experiments.tasks import PHANTOM, PHANTOM_LABELS, PHANTOM_SPLITS, TASKS
from ucvme.cli import run_for_user
from ucvme.errors import UserError, listing
from ucvme.methods import all_methods
from ucvme.recipes.presets import ENSEMBLE

CAMUS_METHODS = ("ucvme", "supervised", "baseline")


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("task", choices=("age", "lvef"))
    add("--data", default="data", help="folder or archive; for lvef also CAMUS or 'phantom'")
    add("--scale", default="paper", help="paper, cpu, short (age only) or best (not CAMUS)")
    add("--methods", nargs="+", help="each may change the recipe, as in ucvme:dropout=0,draws=1")
    add("--labels", nargs="+", type=int)
    add("--seeds", nargs="+", type=int)
    add("--device", default="auto")
    add("--runs", type=Path, default=Path("runs"))
    add("--results", type=Path, default=HERE / "results")
    add("--search", action="store_true", help="leave the test split unscored")
    add("--keep-recorded", action="store_true", help="also skip cells that others have recorded")
    add("--no-estimate", action="store_true", help="start without timing a step")
    add("--dry-run", action="store_true", help="print the runs and the estimate, and stop")
    add("--cluster", choices=("slurm", "local"), help="spread the runs with submitit")
    add("--jobs", type=int, help="runs at a time; default: 16 on Slurm, else one for each GPU")
    add("--submit", nargs="+", default=[], metavar="KEY=VALUE", help="as slurm_partition=gpu")
    args = parser.parse_args(argv)
    if args.task == "lvef" and (Path(args.data) / camus.LIST).is_file():
        args.task = "camus"
    return args


def _whole_grid(task: str) -> list[tuple[str, str, int]]:
    """Each method, variant and label count of the paper's tables, then our further methods."""
    headline, own = TASKS[task].labels[0], read_published(HERE, task)[CELL]
    entries = [("ucvme", "", headline), *own.itertuples(index=False, name=None)]
    entries += [(method, "", headline) for method in all_methods()]
    return sorted(dict.fromkeys(entries), key=lambda entry: entry[2] != headline)


def _entries(args: argparse.Namespace) -> list[tuple[str, str, int]]:
    paper_counts = TASKS[args.task].labels
    counts = PHANTOM_LABELS if args.data == PHANTOM else paper_counts
    if args.methods:
        methods = [name.partition(":") for name in args.methods]
        return [(m, variant, n) for n in args.labels or counts for m, _, variant in methods]
    if args.task == "camus":
        return [(m, "", n) for n in args.labels or counts for m in CAMUS_METHODS]
    if args.scale == BEST:
        return [(ENSEMBLE, "", n) for n in args.labels or counts[:1]]
    grid = _whole_grid(args.task)
    if args.labels:
        return [(m, "", n) for n in args.labels for m in dict.fromkeys(m for m, *_ in grid)]
    own_count = dict(zip(paper_counts, counts, strict=True))
    everything = PHANTOM_SPLITS[0] if args.data == PHANTOM else None
    return [(m, variant, own_count.get(n, everything or n)) for m, variant, n in grid]


def plan(args: argparse.Namespace) -> list[Cell]:
    """The headline cell comes first, and every cell has one seed before any has two."""
    seeds = args.seeds or range(TASKS[args.task].seeds if args.scale == "paper" else 3)
    results = args.results / "search" if args.search else args.results
    shared = (args.data, args.device, args.runs, results, not args.search)
    return [
        Cell(args.task, args.scale, method, variant, count, seed, *shared)
        for seed, (method, variant, count) in product(seeds, _entries(args))
    ]


def summary(cell: Cell, record: dict[str, Any]) -> str:
    text = f"{cell.name}{' (synthetic)' if record['synthetic'] else ''}: {record['seconds']:.0f} s"
    for split in ("val", "test", "test_without_twins", "test_many_clips", "test_one_frame"):
        if scores := record.get(split):
            text += f"\n  {split}: MAE {scores['mae']:.3f}, R² {scores['r2']:.3f}"
        if scores and "auc_under_40" in scores:
            text += (
                ", bias {bias:.2f}, limits of agreement {lower_limit:.1f} to {upper_limit:.1f}, "
                "AUC {auc_under_40} (EF < 40) and {auc_under_50} (EF < 50)"
            ).format(**scores)
    return text


def _announce(cells: list[Cell], estimate: bool) -> None:
    print(f"{len(cells)} runs to do:", *(cell.name for cell in cells), sep="\n  ", flush=True)
    if estimate and all(cell.method != ENSEMBLE for cell in cells):  # it times one network
        seconds = estimate_seconds(cells)
        length = f"{seconds / 3600:.1f} hours" if seconds > 5400 else f"{seconds / 60:.0f} minutes"
        print(f"Estimated time on this machine: {length}.", flush=True)


def run_grid(args: argparse.Namespace) -> None:
    cells = []
    for cell in plan(args):
        # A record that came with the checkout is someone else's result, not a reproduction.
        if (record := cell.record()) and (args.keep_recorded or cell.folder.exists()):
            print(f"Already done: {summary(cell, record)}")
        else:
            cells.append(cell)
    if not cells:
        return
    cells[0].table()  # missing data is one error, not one for each cell
    _announce(cells, not (args.no_estimate or args.cluster))
    if args.dry_run:
        return
    if args.cluster:
        from experiments.cluster import on_cluster  # only this needs submitit

        outcomes = on_cluster(cells, args.cluster, args.jobs, args.submit)
    else:
        outcomes = ((cell, attempt(cell)) for cell in cells)
    failed = []
    for cell, outcome in outcomes:
        if isinstance(outcome, str):
            print(f"{cell.name} failed: {outcome}", file=sys.stderr)
            failed.append(cell.name)
        else:
            print(summary(cell, outcome), flush=True)
    if failed:
        raise UserError(f"{len(failed)} of {len(cells)} runs failed: {listing(failed)}.")


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    run_for_user(lambda: run_grid(args))


if __name__ == "__main__":
    main()
