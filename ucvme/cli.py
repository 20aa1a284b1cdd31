"""The command line. It imports torch only once the arguments are good."""

import json
import logging
import os
import shutil
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NoReturn

from jsonargparse import SUPPRESS, ArgumentParser

from ucvme.config import Columns, Config, add_flags
from ucvme.errors import Interrupted, UserError
from ucvme.files import cache_folder
from ucvme.setting import Clips, Precision

log = logging.getLogger("ucvme")


class Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        self.exit(2, f"error: {' '.join(message.split())}\nSee --help.\n")


def _fit(**arguments: Any) -> None:
    from ucvme.fitting import fit

    scores = fit(**arguments).record.result["val"]
    log.info("Held-out MAE %.4g on %d rows.", scores["mae"], scores["n"])
    log.info("See %s.", Path(arguments["out"]) / "report.html")


def _compare(**arguments: Any) -> None:
    from ucvme.comparing import compare

    result = compare(**arguments)
    print(json.dumps(result), flush=True)
    log.info("\nSee %s.\n%s", Path(arguments["out"]) / "report.html", result["conclusion"])


def _load(arguments: dict[str, Any]) -> Any:
    from ucvme.inference.model import load

    names = ("run", "device", "clips", "precision")
    return load(**{name: arguments.pop(name) for name in names if name in arguments})


def _output_file(out: str, run: str, data: str | None = None, flag: str = "--out") -> Path:
    """Check, before any work, that the result can be written and will destroy nothing."""
    from ucvme.datasets.paths import IMAGE_SUFFIXES, VIDEO_SUFFIXES
    from ucvme.inference.run_folder import OWN_FILES

    path = Path(out).resolve()
    is_media = path.suffix.lower() in IMAGE_SUFFIXES + VIDEO_SUFFIXES
    if is_media or (path.exists() and not path.is_file()):
        raise UserError(f"{flag} {out} is a folder, a device or a media file. Name a plain file.")
    inputs = [Path(run) / name for name in OWN_FILES] + ([Path(data)] if data else [])
    if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
        raise UserError(f"{flag} {out} is one of this command's inputs. Name another file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _predict(out: str, **arguments: Any) -> None:
    from ucvme.datasets.writing import check_format, write_table

    check_format(Path(out))
    path = _output_file(out, arguments["run"], arguments["data"])
    write_table(_load(arguments).predict(**arguments), path)


def _evaluate(report: str | None = None, **arguments: Any) -> None:
    from ucvme.inference.evaluation import evaluate
    from ucvme.inference.run_folder import read_history

    run = arguments["run"]
    if report and Path(report).suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--report {report} must end in .html.")
    path = _output_file(report, run, arguments["data"], "--report") if report else None
    model = _load(arguments)
    scores, rows = evaluate(model, **arguments)
    print(json.dumps(scores))
    if path:
        from ucvme.reporting.report import write_report

        write_report(path, model, read_history(Path(run)), rows, scores, arguments.get("coverage"))


def _suggest(out: str | None = None, **arguments: Any) -> None:
    from ucvme.datasets.writing import check_format, write_table
    from ucvme.inference.suggest import suggest

    path = _output_file(out, arguments["run"], arguments["data"]) if out else None
    if path:
        check_format(path)
        if path.exists():
            raise UserError(f"{out} exists, and may hold labels typed since. Name a new --out.")
    write_table(suggest(_load(arguments), **arguments), path)


def _export(run: str, out: str | None = None, coverage: float | None = None) -> None:
    model = _load({"run": run, "device": "cpu"})
    path = _output_file(out or str(Path(run) / "model.onnx"), run)
    model.export(path, coverage)
    log.info("Wrote %s.", path)


def _import_checkpoint(**arguments: Any) -> None:
    from ucvme.importing import import_checkpoint

    import_checkpoint(**arguments)


def _demo(**arguments: Any) -> None:
    from ucvme.demo import run_demo

    run_demo(**arguments)


def _clear_cache() -> None:
    folder = cache_folder()
    shutil.rmtree(folder)
    log.info("Cleared %s.", folder)


RGB = {"type": float, "nargs": 3}
ARGUMENTS: dict[str, dict[str, Any]] = {
    "table": {"help": "CSV, TSV, .xlsx or Parquet file with one row a sample."},
    "run": {"help": "A run folder."},
    "data": {"help": "A table; predict also takes a folder of images or videos."},
    "--out": {"help": "Where to write. A table may be .csv, .tsv, .xlsx or .parquet."},
    "--root": {"help": "Folder that the paths are relative to. Default: the table's."},
    "--unlabeled": {"help": "Folder of further unlabelled images or videos."},
    "--config": {"action": "config", "help": "YAML file of any of these settings."},
    "--coverage": {"type": float, "help": "Share of labels that intervals hold. Default: 0.9."},
    "--split": {"type": Literal["train", "val", "test"], "help": "Rows to score. Default: test."},
    "--by": {"action": "extend", "nargs": "+", "help": "Columns whose values are scored apart."},
    "--report": {"help": "An .html file to write the scores and their figures to."},
    "--count": {"type": int, "help": "Rows to suggest. Default: 50."},
    "--device": {"help": "auto, cpu, cuda or cuda:N."},
    "--clips": {"type": Clips, "help": "Clips of each video: a count, or all."},
    "--precision": {"type": Precision, "help": "bf16 is faster, and exact to 2-3 digits."},
    "file": {"help": "Their best.pt or checkpoint.pt."},
    "--target": {"help": "The column that evaluate scores. Default: age, or EF for video."},
    "--pixel-mean": RGB | {"help": "Red, green, blue, with white at 1. Default: their data's."},
    "--pixel-deviation": RGB | {"help": "Likewise."},
    "--target-center": {"type": float, "help": "Added to the output. Default: 35, or 0 for video."},
    "--target-scale": {"type": float, "help": "Multiplies it first. Default: 11, or 1 for video."},
    "--steps": {"type": int, "help": "Optimiser steps."},
    "--seed": {"type": int, "help": "Seeds the weights and every batch."},
}
FITTING = "table --out! --root --unlabeled --config"
SCORING = "run data --root --coverage --device --clips --precision"
# A "!" marks a required flag.
COMMANDS: dict[str, tuple[Callable[..., None], str, str]] = {
    "fit": (_fit, "Train on a table, or resume.", FITTING),
    "predict": (_predict, "Write predictions with intervals.", f"{SCORING} --out!"),
    "evaluate": (
        _evaluate,
        "Print scores on labelled rows, as JSON.",
        f"{SCORING} --split --by --report",
    ),
    "compare": (_compare, "Judge a model against simpler ones, or resume.", FITTING),
    "suggest": (_suggest, "List the rows to label next.", "run data --root --count --out --device"),
    "export": (_export, "Write the model as ONNX.", "run --out --coverage"),
    "import-checkpoint": (
        _import_checkpoint,
        "Make a run of a checkpoint from the UCVME authors' code.",
        "file --out! --target --pixel-mean --pixel-deviation --target-center --target-scale",
    ),
    "demo": (
        _demo,
        "Train on built-in data, with and without unlabelled rows.",
        "--out! --steps --seed",
    ),
    "clear-cache": (_clear_cache, "Delete the cache of decoded videos.", ""),
}


def build_parser() -> Parser:
    parser = Parser(prog="ucvme", description="Regression with few labels.", print_config=None)
    commands = parser.add_subcommands(dest="command")
    for name, (_, summary, arguments) in COMMANDS.items():
        command = Parser(description=summary, print_config=None)
        for argument in arguments.split():
            flag = argument.rstrip("!")
            extra = {"required": True} if flag != argument else {"default": SUPPRESS}
            plain = flag[0] != "-" or flag == "--config"
            command.add_argument(flag, **ARGUMENTS[flag], **({} if plain else extra))
        if arguments == FITTING:
            add_flags(command, Columns)
            add_flags(command, Config)
        commands.add_subcommand(name, command, help=summary)
    return parser


def run_for_user(action: Callable[[], object]) -> None:
    """Log to standard error, and end in a short message where the user can act on one."""
    handler = logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        action()
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except Interrupted as stop:
        log.info("Saved and stopped. The same command resumes.")
        sys.exit(128 + stop.signal_number)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)


def main(argv: list[str] | None = None) -> None:
    parsed = build_parser().parse_args(argv).as_dict()
    arguments = parsed.get(parsed["command"], {})
    arguments.pop("config", None)
    run_for_user(lambda: COMMANDS[parsed["command"]][0](**arguments))
