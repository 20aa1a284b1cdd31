"""`compare`, and the report that it shares with `fit` and `evaluate`."""

import json
import re
from html import unescape

import numpy as np
import pandas as pd
import pytest
from helpers import FILES, feature_frame

from ucvme import UserError, compare, comparing, fit, load
from ucvme.learners.finetune import Finetune


def cells(page):
    """The rows of a page's tables, less the intervals in brackets."""
    rows = re.findall(r"<tr>(.*?)</tr>", re.sub(r" \([^)]*\)</td>", "</td>", page.read_text()))
    return [[unescape(cell) for cell in re.findall(r"<t[dh]>(.*?)</t[dh]>", row)] for row in rows]


def errors(run):
    return pd.read_csv(run / "validation.csv").eval("abs(prediction - label)")


def test_arms_are_paired_on_grouped_folds_and_never_see_test_labels(tmp_path, ucvme, refusal):
    frame = feature_frame(200).assign(patient=np.arange(200) // 2)
    frame["y"] = (frame.y + 3 * frame.b**2).where(~frame.index.isin(range(120, 180)))
    frame["split"] = ["train"] * 180 + ["test"] * 20
    frame.to_csv(table := tmp_path / "t.csv", index=False)
    command = ["compare", table, "--target=y", "--group=patient", "--effort=quick", "--out"]
    printed = ucvme(*command, out := tmp_path / "study")
    result = json.loads(printed.out)
    models = result["models"]
    assert list(models) == ["default", "labels_only", "simple", "median"]
    assert "difference_interval" not in models["default"]
    assert [scores["n"] for scores in models.values()] == [120] * 4
    assert models["labels_only"]["difference_interval"] == [0, 0]
    assert printed.err.endswith("did not help: this model does not learn from them.\n")

    gaps = (errors(out / "simple") - errors(out / "default")).groupby(frame.patient[:120]).mean()
    normal = gaps.mean() + np.array([-2, 2]) * gaps.sem()
    assert models["simple"]["difference_interval"] == pytest.approx(normal, rel=0.08)
    assert normal[0] > 0
    seen = load(out / "default").seen
    np.testing.assert_array_equal(seen.folds, load(out / "simple").seen.folds)
    y = frame.y[seen.positions].to_numpy()
    guesses = [np.median(y[seen.folds != fold]) for fold in seen.folds]
    assert models["median"]["mae"] == pytest.approx(np.abs(y - guesses).mean())
    curve = result["learning_curve"]
    assert [(point["labels"], point["n"]) for point in curve] == [(30, 120), (60, 120), (120, 120)]
    assert curve[0]["mae"] > curve[2]["mae"] == models["default"]["mae"]
    assert ["Always the median", f"{models['median']['mae']:.3f}"] in [
        row[:2] for row in cells(out / "report.html")
    ]

    frame.loc[180:, "y"] = 0
    assert compare(frame, target="y", group="patient", effort="quick") == result
    assert "another seed" in refusal(*command, out, "--seed=1")
    assert "not a comparison" in refusal(*command, out / "default")
    assert "needs folds" in refusal(*command, tmp_path / "new", "--folds=0")


@pytest.mark.parametrize("kind", ["image", "video"])
def test_a_comparison_resumes_and_fits_nothing_twice(kind, tables, tmp_path, monkeypatch):
    real, trained = Finetune.learn, []

    def learn(self, *arguments):
        trained.append(self.config.unlabeled_weight)
        if len(trained) == 4:
            raise KeyboardInterrupt
        return real(self, *arguments)

    monkeypatch.setattr(Finetune, "learn", learn)
    monkeypatch.setattr("ucvme.reporting.report.write_report", lambda *_: None)
    settings = FILES | {"target": "y", "steps": 4, "folds": 2, "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        compare(tables[kind], **settings)
    result = compare(tables[kind], **settings)
    assert [weight > 0 for weight in trained] == [True] * 3 + [False] * 4
    gain = errors(tmp_path / "labels_only").mean() - errors(tmp_path / "default").mean()
    assert result["models"]["labels_only"]["difference"] == pytest.approx(gain, abs=1e-6)
    monkeypatch.setattr("ucvme.fitting._train", None)
    assert compare(tables[kind], **settings) == result


@pytest.mark.parametrize(
    ("interval", "words"),
    [
        ([0.1, 0.3], "rows helped: the mean error was 1.00 with them and 1.20 without"),
        ([-0.1, 0.3], "could not be chance"),
        ([-0.3, -0.1], "did harm"),
        (None, "too few labels"),
    ],
)
def test_the_conclusion_follows_the_interval(interval, words):
    control = {"mae": 1.2, "difference": 0.2, "difference_interval": interval}
    models = {"default": {"mae": 1.0}, "labels_only": control}
    assert words in comparing.conclusion(models, unlabeled=10)


def test_few_labels_and_several_targets():
    frame = feature_frame(12).eval("z = 2 * a")
    result = compare(frame, target=["y", "z"], effort="quick")
    median, default = result["models"]["median"], result["models"]["default"]
    assert median["difference"] == pytest.approx(median["mae"] - default["mae"])
    assert [point["labels"] for point in result["learning_curve"]] == [6, 12]
    with pytest.raises(UserError, match="out must be a path"):
        compare(frame, target="y", out=3)


def test_reports_show_the_scores_and_name_suspect_labels(tmp_path, ucvme, refusal):
    frame = feature_frame(200).assign(id=[f"<b>{n}" for n in range(200)])
    frame["split"] = ["train"] * 140 + ["test"] * 60
    frame.loc[7, "y"] = 5000
    run, table, page = tmp_path / "run", tmp_path / "t.csv", tmp_path / "test.html"
    model = fit(frame, target="y", effort="quick", out=run)
    frame.assign(site=["<script>", "b"] * 100).to_csv(table, index=False)
    ucvme("evaluate", run, table, "--by", "site", "--report", page, "--coverage", 0.8)

    test = model.predict(frame[140:], coverage=0.8).eval("error = abs(prediction - y)")
    text, rows = page.read_text(), cells(page)
    assert f"Predictions of y were off by {test.error.mean():.3f} on average" in text
    assert f"held {test.y.between(test.lower, test.upper).mean():.0%}" in text
    assert ["<script>", "30", f"{test.error[::2].mean():.3f}"] in [row[:3] for row in rows]
    assert f"80% prediction intervals were {(test.upper - test.lower).mean():.3f} wide" in text
    worst = test.error.idxmax()
    assert rows[rows.index(["Name", "True", "Predicted", "Prediction interval"]) + 1][0] == (
        f"row {worst + 2}: <b>{worst}"
    )
    assert ["row 8: <b>7", "5000"] in cells(run / "report.html")
    assert "<script" not in text and "<b>" not in text and "://" not in text
    assert "must end in .html" in refusal("evaluate", run, table, "--report", table)
    assert "inputs" in refusal("evaluate", run, table, "--report", run / "report.html")
