"""The manual's commands and examples run, and its links lead somewhere."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from helpers import FILES, feature_frame

from experiments.reproduce import parse_arguments, plan
from ucvme.cli import build_parser
from ucvme.recipes import presets

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "data/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(pattern):
    pages = [page for page in PAGES if re.search(pattern, page.read_text(), re.MULTILINE)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def tiny(requested, kind, *rest, real=presets.for_network):
    small = FILES if kind == "image" else {}
    return real(small | dict(requested), kind, *rest) | small | {"steps": 3}


@pytest.fixture
def readers_folder(tables, tmp_path, monkeypatch):
    """The files that the manual speaks of. Defaults shrink, so that nothing is downloaded."""
    shutil.copytree(tables["image"].parent, tmp_path / "new_images")
    rows = pd.read_csv(tables["image"]).rename(columns={"y": "age"})
    rows["path"] = "new_images/" + rows["path"]
    rows["split"] = ["train"] * 8 + ["test"] * 2 + ["val"] * 40 + ["train"] * 10
    rows.loc[:49, "age"] = range(50)
    rows.to_csv(tmp_path / "table.csv", index=False)
    rows[["path"]].to_csv(tmp_path / "new.csv", index=False)
    monkeypatch.setattr(presets, "for_network", tiny)
    monkeypatch.chdir(tmp_path)


def check_make(words):
    """A dry run: CI runs the targets themselves, and a grid takes hours."""
    for line in subprocess.check_output([*words, "-n"], cwd=ROOT, text=True).splitlines():
        if "experiments.reproduce" in line:
            assert all(cell.config for cell in plan(parse_arguments(shlex.split(line)[3:])))


@pages_with("^```sh")
def test_commands(page, readers_folder, ucvme):
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        program, *words = shlex.split(line, comments=True)
        if program == "make":
            check_make([program, *words])
        elif program == "torchrun":  # tests/test_distributed.py runs it
            assert build_parser().parse_args(words[words.index("ucvme") + 1 :]).command == "fit"
        elif program == "ucvme":
            ucvme(*words)
        else:
            assert program == "source", f"Nothing checks {line!r}."


@pages_with("^```python")
def test_python_examples(page, readers_folder):
    rows = feature_frame(60)
    names = {"X": rows[["a", "b"]], "y": rows["y"], "X_new": rows[["a", "b"]][:5]}
    for code in blocks(page, "python"):
        exec(code, names)


@pages_with(r"\]\((?!http)")
def test_links_and_named_functions_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
    for name, target in re.findall(r"\[`[\w.]*?(\w+)`\]\(([^)]*\.py)\)", page.read_text()):
        assert re.search(rf"(def|class) {name}\b", (page.parent / target).read_text()), name
