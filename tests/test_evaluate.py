"""Scores, their intervals, subgroups, and rows that trained the run."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import QUICK, feature_frame

from ucvme import UserError, fit, load
from ucvme.inference.scores import mean_intervals


def patients(count, seed):
    """Three rows a patient, who share part of their error."""
    rng, frame = np.random.default_rng(seed), feature_frame(3 * count, seed)
    frame["y"] += rng.normal(size=count).repeat(3).round(2)
    return frame.assign(patient=[f"{seed}-{n // 3}" for n in range(3 * count)])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    fit(patients(30, 0), target="y", group="patient", out=folder)
    return folder


def test_scores_agree_with_the_predictions(run, tmp_path, ucvme):
    new = patients(40, 1).assign(site=["North", "north ", "", "South"] * 30, age=range(120))
    new.to_csv(tmp_path / "new.csv", index=False)
    scores = json.loads(ucvme("evaluate", run, tmp_path / "new.csv", "--by", "site", "age").out)
    errors = load(run).predict(new).eval("prediction - y")
    assert (scores["n"], scores["n_out_of_fold"]) == (120, 0)
    assert scores["bias"] == pytest.approx(errors.mean())
    assert scores["limits_of_agreement"] == pytest.approx(
        [errors.mean() - 1.96 * errors.std(), errors.mean() + 1.96 * errors.std()]
    )
    median = patients(30, 0).y.median()
    assert scores["baseline_mae"] == pytest.approx((new.y - median).abs().mean())
    by_patient = errors.abs().groupby(new.patient).mean()
    normal = by_patient.mean() + np.array([-2.02, 2.02]) * by_patient.sem()
    assert scores["mae_interval"] == pytest.approx(normal, rel=0.04)
    assert scores["per_group"]["n"] == 40
    assert scores["per_group"]["mae"] == pytest.approx(
        errors.groupby(new.patient).mean().abs().mean()
    )
    sites = scores["by"]["site"]
    assert {name: part["n"] for name, part in sites.items()} == {
        "North": 60,
        "South": 30,
        "(empty)": 30,
    }
    assert sites["South"]["mae"] == pytest.approx(errors[3::4].abs().mean())
    assert list(scores["by"]["age"]) == ["0 to 29", "30 to 59", "60 to 89", "90 to 119"]
    assert scores["by"]["age"]["30 to 59"]["bias"] == pytest.approx(errors[30:60].mean())


def test_intervals_hold_the_truth_though_groups_share_their_errors():
    rng, held = np.random.default_rng(0), []
    for _ in range(200):
        errors = 0.8**0.5 * rng.normal(size=25).repeat(4) + 0.2**0.5 * rng.normal(size=100)
        low, high = mean_intervals(np.abs(errors)[None], np.arange(100) // 4)[0]
        held.append(low < (2 / np.pi) ** 0.5 < high)
    assert 0.9 <= np.mean(held) <= 0.98


def test_many_groups_are_pooled_without_changing_the_interval():
    values = np.random.default_rng(0).normal(size=20_000)
    low, high = mean_intervals(values[None], np.arange(20_000))[0]
    assert high - low == pytest.approx(2 * 1.96 / 20_000**0.5, rel=0.1)


def test_training_rows_are_scored_out_of_fold_in_any_table(run):
    model, trained, new = load(run), patients(30, 0), patients(10, 1)
    assert model.evaluate(trained) == model.record.result["val"]
    assert model.evaluate(trained, split="val") == model.record.result["val"]
    held_out = pd.read_csv(run / "validation.csv").eval("abs(prediction - label)")
    errors = np.r_[held_out[:20], model.predict(new).eval("abs(prediction - y)")]
    mixed = pd.concat([trained[:20], new]).sample(frac=1, random_state=0)
    for table in (mixed, mixed.assign(split="test")):
        scores = model.evaluate(table)
        assert (scores["n"], scores["n_out_of_fold"]) == (50, 20)
        assert scores["mae"] == pytest.approx(errors.mean())
    with pytest.raises(UserError, match="none of the rows that this run held out"):
        model.evaluate(new, split="val")


@pytest.mark.parametrize("kind", ["table", "image", "video"])
def test_training_rows_in_no_fold_are_left_out(kind, tables, caplog):
    model = fit(tables[kind], target="y", steps=2, **QUICK[kind])
    scores = model.evaluate(tables[kind])
    assert (scores["n"], scores["n_out_of_fold"]) == (10, 0)
    assert scores["mae"] == pytest.approx(model.record.result["val"]["mae"])
    assert "Left out 30 rows" in caplog.text
    assert model.evaluate(tables[kind], split="val") == scores
    trained = pd.read_csv(tables[kind]).iloc[model.seen.positions[:5]]
    with pytest.raises(UserError, match="trained this run"):
        model.evaluate(trained, root=tables[kind].parent)


def test_the_users_own_test_rows_stand_though_some_copy_training_rows():
    frame = feature_frame(60)
    frame = pd.concat([frame.assign(split="train"), frame[:10].assign(split="test")])
    scores = fit(frame, target="y", effort="quick").evaluate(frame)
    assert (scores["n"], scores["n_out_of_fold"]) == (10, 0)


def test_new_rows_that_repeat_by_chance_are_not_taken_for_training_rows():
    def graded(seed):
        a, noise = np.random.default_rng(seed).integers(4, size=(2, 100))
        return pd.DataFrame({"a": a, "y": a + noise})

    model = fit(graded(0), target="y", effort="quick")
    assert model.evaluate(graded(0))["n_out_of_fold"] == 100
    assert model.evaluate(graded(1))["n_out_of_fold"] < 15


def test_a_run_shared_without_its_rows_says_so(run, tmp_path, caplog):
    for name in ("run.json", "model.safetensors"):
        shutil.copy(run / name, tmp_path)
    assert load(tmp_path).evaluate(patients(30, 0))["n_out_of_fold"] == 0
    assert "cannot tell which rows trained it" in caplog.text


def test_several_targets_and_tiny_subgroups():
    def both(seed):
        frame = feature_frame(40, seed)
        return frame.assign(z=frame.a.where(frame.index % 2 == 0))

    model = fit(both(0), target=["y", "z"], effort="quick")
    scores = model.evaluate(both(1).assign(site=["a"] * 39 + ["b"]), by="site")
    assert [each["n"] for each in scores["targets"].values()] == [40, 20]
    assert scores["mae"] == pytest.approx(np.mean([s["mae"] for s in scores["targets"].values()]))
    lone = scores["by"]["site"]["b"]
    assert (lone["n"], lone["mae_interval"], lone["targets"]["z"]) == (1, None, {"n": 0})
    json.dumps(scores, allow_nan=False)
    with pytest.raises(UserError, match="no column 'sex'"):
        model.evaluate(both(1), by=["sex"])
