"""The manual's commands and examples run, and its links lead somewhere."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import assert_exported, blocks, feature_frame, pixels_of, record

from experiments.reproduce import parse_arguments, plan
from ucvme import fit, load, methods
from ucvme.cli import build_parser
from ucvme.learners.ensemble import Ensemble
from ucvme.learners.trees import Trees

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "data/README.md", *sorted(ROOT.glob("docs/*.md"))]


def pages_with(pattern):
    pages = [page for page in PAGES if re.search(pattern, page.read_text(), re.MULTILINE)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture
def readers_folder(tables, tiny_encoders, brief_training, tmp_path, monkeypatch):
    """The files that the manual speaks of. Encoders are tiny, and networks take three steps."""
    shutil.copytree(tables["image"].parent, tmp_path / "new_images")
    rows = pd.read_csv(tables["image"]).rename(columns={"y": "age"})
    rows["path"] = "new_images/" + rows["path"]
    rows["split"] = ["train"] * 8 + ["test"] * 2 + ["val"] * 40 + ["train"] * 10
    rows.loc[:49, "age"] = range(50)
    rows.to_csv(tmp_path / "table.csv", index=False)
    rows[["path"]].to_csv(tmp_path / "new.csv", index=False)
    shutil.copy(tables["table"], tmp_path / "features.csv")

    monkeypatch.setattr(methods, "_REGISTERED", methods.all_methods())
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


def run_users_script(number):
    code = blocks(ROOT / "docs/extending.md", "python")[number]
    assert len(code.splitlines()) < 40
    Path("mine.py").write_text(code)
    return runpy.run_path("mine.py", run_name="__main__")


def test_a_users_method_gets_its_option_and_exports(readers_folder):
    run_users_script(0)
    assert record(Path("pi"))["config"]["options"] == {"jitter": 0.2}
    assert (pd.read_csv("pi/history.csv").agreement > 0).all()
    rows = pd.read_csv("features.csv")
    assert_exported("pi.onnx", {"input": rows[["a", "b"]]}, load("pi").predict(rows))


def test_a_users_learner_is_calibrated_exports_and_joins_an_ensemble(readers_folder):
    line, new = run_users_script(1)["RobustLine"](), feature_frame(300, seed=1)
    scores = load("line").evaluate(new)
    assert scores["mae"] < 0.25 and scores["coverage"] > 0.8  # the noise alone gives 0.16
    assert_exported("line.onnx", {"input": new[["a", "b"]]}, load("line").predict(new))
    both = Ensemble({"line": line, "trees": Trees(boosted=True, seed=0)})
    assert fit("features.csv", target="y", learner=both).record.result["members"][0]["share"] > 0.5


def test_a_users_encoder_exports_and_serves_frozen(readers_folder, tables):
    encoder = run_users_script(2)["encoder"]
    model, paths = load("own", encoder=encoder), pd.read_csv("new.csv").path
    assert_exported("own.onnx", {"input": pixels_of(model, paths)}, model.predict("new.csv"))
    fit(tables["image"], target="y", encoder=encoder, effort="quick", size=16, out="frozen")
    assert load("frozen", encoder=encoder).record.result["val"]["r2"] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(("number", "run"), [(0, "pi"), (1, "line")])
def test_another_process_loads_a_users_run_once_it_has_the_script(number, run, readers_folder):
    expected = run_users_script(number)["model"].predict("features.csv").prediction[0]
    code = f"import ucvme; print(ucvme.load('{run}').predict('features.csv').prediction[0])"
    options = {"capture_output": True, "text": True, "env": os.environ | {"PYTHONPATH": str(ROOT)}}
    bare, whole = (
        subprocess.run([sys.executable, "-c", start + code], **options)
        for start in ("", "import mine; ")
    )
    assert "import" in bare.stderr.lower().splitlines()[-1] and "UserError" in bare.stderr
    assert float(whole.stdout) == pytest.approx(expected)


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
