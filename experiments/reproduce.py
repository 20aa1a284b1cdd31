"""Run a grid of methods, label counts and seeds: what `make reproduce-age` and `-lvef` call."""

import argparse
import sys
import traceback
from itertools import product
from pathlib import Path
from typing import Any

from experiments.cells import HERE, Cell
from experiments.estimate import estimate_seconds
from experiments.tasks import PHANTOM, PHANTOM_LABELS, TASKS
from ucvme.cli import run_for_user
from ucvme.errors import UserError, listing


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("task", choices=TASKS)
    add("--data", default="data", help="folder or archive; for lvef also 'phantom'")
    add("--scale", default="paper", help="paper or cpu")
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
    return parser.parse_args(argv)


def plan(args: argparse.Namespace) -> list[Cell]:
    """The headline cell comes first, and every cell has one seed before any has two."""
    task = TASKS[args.task]
    labels = args.labels or (PHANTOM_LABELS if args.data == PHANTOM else task.labels)
    seeds = args.seeds or range(task.seeds if args.scale == "paper" else 3)
    methods = [name.partition(":") for name in args.methods or task.methods]
    results = args.results / "search" if args.search else args.results
    shared = (args.data, args.device, args.runs, results, not args.search)
    return [
        Cell(args.task, args.scale, method, variant, count, seed, *shared)
        for seed, count, (method, _, variant) in product(seeds, labels, methods)
    ]


def summary(cell: Cell, record: dict[str, Any]) -> str:
    text = f"{cell.name}{' (synthetic)' if record['synthetic'] else ''}: {record['seconds']:.0f} s"
    for split in ("val", "test", "test_without_twins", "test_many_clips", "test_one_frame"):
        if scores := record.get(split):
            text += f"\n  {split}: MAE {scores['mae']:.3f}, R² {scores['r2']:.3f}"
        if scores and "bias" in scores:
            text += (
                ", bias {bias:.2f}, limits of agreement {lower_limit:.1f} to {upper_limit:.1f}, "
                "AUC {auc_under_40} (EF < 40) and {auc_under_50} (EF < 50)"
            ).format(**scores)
    return text


def _announce(cells: list[Cell], estimate: bool) -> None:
    print(f"{len(cells)} runs to do:", *(cell.name for cell in cells), sep="\n  ", flush=True)
    if estimate:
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
    _announce(cells, not args.no_estimate)
    if args.dry_run:
        return
    failed = []
    for cell in cells:
        try:
            print(summary(cell, cell.run()), flush=True)
        except Exception as error:  # one bad cell must not cost the rest of a long grid
            detail = str(error) if isinstance(error, UserError) else traceback.format_exc()
            print(f"{cell.name} failed: {detail}", file=sys.stderr)
            failed.append(cell.name)
    if failed:
        raise UserError(f"{len(failed)} of {len(cells)} runs failed: {listing(failed)}.")


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    run_for_user(lambda: run_grid(args))


if __name__ == "__main__":
    main()
