"""Print the benchmark tables, as Markdown. Nothing else should be running."""

import argparse
import os
import tempfile

from experiments.benchmarks import interfaces, parts, ratios
from ucvme.devices import choose_device, describe

SECTIONS = {
    section.__name__: section
    for section in (
        ratios.training_step,
        ratios.prediction,
        parts.loading,
        parts.video_cache,
        parts.methods,
        parts.loss_functions,
        interfaces.start_up,
        interfaces.commands,
        interfaces.python_calls,
        interfaces.estimator,
        interfaces.own_run,
    )
}


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.{1 if value >= 10 else 2}f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    add("--device", default="cpu")
    add("--baseline", nargs=1, help="script to compare with, in place of step.py --literal")
    add("--rounds", type=int, default=1, help="times that the two sides alternate")
    add("--steps", type=int, help="timed steps in each process, after one to warm up")
    add("--run", help="a finished run on images, for own_run to predict with")
    add("--images", type=int, default=10_000, help="how many it predicts")
    args = parser.parse_args()
    print(describe(choose_device(args.device)))
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        for name in args.only:
            print(f"\n### {name.replace('_', ' ').capitalize()}\n")
            for number, row in enumerate(SECTIONS[name](args)):
                if number == 0:
                    print("|", " | ".join(row), "|\n" + "|---" * len(row) + "|")
                print("|", " | ".join(map(_cell, row.values())), "|", flush=True)


if __name__ == "__main__":
    main()
