"""The manual's study runs from its table to its report."""

import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import blocks, write_videos

MANUAL = Path(__file__).parents[1] / "docs/usage.md"


def lines(language):
    return "".join(blocks(MANUAL, language)).splitlines()


@pytest.fixture
def study(tiny_encoders, brief_training, tmp_path, monkeypatch):
    """Encoders are tiny, and networks take three steps."""
    (tmp_path / "clips").mkdir()
    videos, number = write_videos(tmp_path / "clips", 56), np.arange(56)
    columns = {
        "file": [f"clips/{name}" for name in videos["path"]],
        "ef": np.where((number >= 24) & (number < 46), np.nan, videos["y"]),
        "patient": [f"p{n // 2}" for n in number],
        "site": np.where(number % 4 < 2, "Lyon", "Leeds"),
        "sex": np.where(number % 8 < 4, "F", "M"),
        "split": np.where(number < 46, "train", "test"),
    }
    assert ",".join(columns) == lines("csv")[0]
    pd.DataFrame(columns).to_csv(tmp_path / "study.csv", index=False)
    pd.DataFrame(columns)[["file"]][:3].to_csv(tmp_path / "new.csv", index=False)

    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("effort", ["quick", pytest.param("standard", marks=pytest.mark.slow)])
def test_the_study(effort, study, ucvme):
    printed = {}
    for line in lines("console"):
        _, command, *words = shlex.split(line)
        printed[command] = ucvme(command, *words, *[f"--effort={effort}"] * ("--target" in words))
    comparison, scores = (json.loads(printed[name].out) for name in ("compare", "evaluate"))
    fitted = json.loads(Path("run/run.json").read_text())["result"]["val"]
    assert comparison["models"]["default"]["mae"] == pytest.approx(fitted["mae"], rel=1e-3)
    assert printed["compare"].err.endswith(comparison["conclusion"] + "\n")
    assert comparison["conclusion"] in Path("comparison/report.html").read_text()
    assert len(pd.read_csv("next.csv")) == 20 and len(pd.read_csv("predictions.csv")) == 56
    assert {site: own["n"] for site, own in scores["by"]["site"].items()} == {"Leeds": 6, "Lyon": 4}
    assert "<td>Lyon</td>" in Path("test.html").read_text() and Path("run/model.onnx").exists()
    for key in scores.keys() - {"clips"}:
        assert f"`{key}`" in MANUAL.read_text()
