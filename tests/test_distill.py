"""Pseudo-labels made once, by a teacher, between two rounds of one pair of networks."""

import os
import signal
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import FILES, flags, same_weights, write_images

from ucvme import fit, load
from ucvme.learners import distill
from ucvme.learners.finetune import Finetune
from ucvme.methods.teaching import taught
from ucvme.recipes.resolve import Facts, resolve
from ucvme.training.step import Stepper

BULK = FILES | {"pseudo_labels": "bulk", "steps": 8, "ramp": 0.5, "validations": 2}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """40 labelled, 40 unlabelled and 40 validation rows. `truth` has every brightness."""
    folder = tmp_path_factory.mktemp("pictures")
    frame = pd.DataFrame(write_images(folder, 120))
    frame["path"], frame["truth"] = f"{folder}/" + frame["path"], frame["y"]
    frame["split"] = np.repeat(["train", "train", "val"], 40)
    frame.loc[40:79, "y"] = np.nan
    return frame


@pytest.fixture
def made(monkeypatch):
    """Each run's pseudo-labels for the unlabelled pictures, in the networks' units."""
    runs, teach = [], distill._taught

    def recording(examples, opinions):
        runs.append(opinions[0, 0, :, 0])
        return teach(examples, opinions)

    monkeypatch.setattr(distill, "_taught", recording)
    return runs


def scored_by_round(monkeypatch, first, student, control):
    def validate(self, network, examples, place, step):
        return {"mae": first if not self.start else control if examples.taught is None else student}

    monkeypatch.setattr(Finetune, "_validate", validate)


def test_the_frozen_model_teaches_networks_that_have_learned_nothing(pictures, made):
    model = fit(pictures.drop(columns="truth"), target="y", lr=0, **BULK | {"unlabeled_batch": 10})
    scaling = model.record.scaling
    pseudo_labels = made[0].numpy() * scaling.scale + scaling.center
    assert np.abs(pseudo_labels - pictures.truth[40:80]).mean() < 4  # guessing gives 40


def test_the_first_round_is_the_controls_and_the_second_is_not(pictures, tmp_path, monkeypatch):
    scored_by_round(monkeypatch, 2.0, 1.0, 1.0)
    for weight in (0, 1):
        fit(pictures, target="y", out=tmp_path / f"{weight}", unlabeled_weight=weight, **BULK)
    control, ours = (pd.read_csv(tmp_path / f"{weight}/history.csv") for weight in (0, 1))
    assert list(ours.step) == [4, 8]
    assert list(ours.regression == control.regression) == [True, False]
    assert list(ours.unlabeled_regression.notna()) == [False, True]


def test_calibration_labels_change_no_weight(pictures, tmp_path):
    fit(pictures, target="y", out=tmp_path / "a", **BULK)
    held_out = pd.read_csv(tmp_path / "a/validation.csv").query("purpose == 'calibration'")
    spoiled = pictures.assign(y=pictures.y.mask(pictures.path.isin(held_out.name), 3.0))
    assert (spoiled.y < 4).sum() == 20
    fit(spoiled, target="y", out=tmp_path / "b", **BULK)
    assert same_weights(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("reason", ["no selection rows", "a useless teacher", "a poor student"])
def test_unproven_pseudo_labels_leave_the_controls_weights(reason, pictures, tmp_path, monkeypatch):
    settings = BULK | {"target": "y", "calibration_share": 1.0 if "rows" in reason else 0.5}
    scored_by_round(monkeypatch, 2.0, 3.0 if "student" in reason else 1.0, 1.5)
    if "teacher" in reason:
        monkeypatch.setattr(distill, "LEAST_LEAD", 1.0)
    fit(pictures, out=tmp_path / "control", unlabeled_weight=0, **settings)
    fit(pictures, out=tmp_path / "ours", **settings)
    assert same_weights(tmp_path / "control", tmp_path / "ours")
    assert "none of the 40 unlabelled" in (tmp_path / "ours/report.html").read_text()


def test_a_round_that_helps_is_kept_and_reported_so(pictures, tmp_path, monkeypatch):
    scored_by_round(monkeypatch, 2.0, 1.0, 0.5)
    fit(pictures, target="y", out=tmp_path, unlabeled_batch=5, **BULK)
    page = (tmp_path / "report.html").read_text()
    assert "those of step 8.</p>" in page and "learned from 20 of the 40" in page


@pytest.mark.parametrize("stop", [2, 4, 6, 8, 10])
def test_a_run_resumes_within_or_between_rounds(stop, pictures, tmp_path, ucvme, monkeypatch):
    scored_by_round(monkeypatch, 2.0, 3.0, 1.0)  # so the second round is repeated
    pictures.to_csv(table := tmp_path / "table.csv", index=False)
    whole, real_step, steps = fit(table, target="y", **BULK), Stepper.__call__, []

    def stopping_step(self, step, inputs):
        steps.append(step)
        if len(steps) == stop:
            os.kill(os.getpid(), signal.SIGTERM)
        return real_step(self, step, inputs)

    monkeypatch.setattr(Stepper, "__call__", stopping_step)
    command = ["fit", table, "--out", tmp_path / "resumed", *flags("image", **BULK)]
    with pytest.raises(SystemExit, match="143"):
        ucvme(*command)
    ucvme(*command)
    assert steps == [0, 1, 2, 3] * 3
    assert {path.stem for path in (tmp_path / "resumed").glob("*.safet*")} == {"model", "held_out"}
    pd.testing.assert_frame_equal(whole.predict(table), load(tmp_path / "resumed").predict(table))


@pytest.mark.parametrize(("kind", "method"), [("table", "ucvme"), ("image", "mean_teacher")])
def test_other_inputs_and_methods_are_refused(kind, method, tables, tmp_path, refusal):
    settings = flags(kind, method=method, pseudo_labels="bulk")
    assert "--pseudo-labels" in refusal("fit", tables[kind], "--out", tmp_path, *settings)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"method": "ucvme"}, "bulk"),
        ({"encoder": "resnet18.tv_in1k"}, "bulk"),
        ({"encoder": "small_cnn"}, "fast"),
        ({"pretrained": False}, "fast"),
        ({"method": "rankup"}, "fast"),
        ({"ramp": 0.3}, "bulk"),
    ],
)
def test_bulk_is_the_default_only_where_a_frozen_model_has_something_to_read(settings, expected):
    assert resolve(settings, Facts("image", 1000)).config.pseudo_labels == expected


def test_a_pseudo_label_follows_its_student_whose_statistics_stay():
    student, weak = torch.nn.BatchNorm1d(1), torch.tensor([[10.0], [30.0]])
    student.config = SimpleNamespace(teacher_share=0.25)
    teacher = torch.tensor([[[3.0], [5.0]], [[-2.0], [-2.0]]])
    with taught(SimpleNamespace(views={"weak": weak}, taught=teacher), student, student) as label:
        student(weak + 100)
    # The student's own answers are -1 and 1.
    torch.testing.assert_close(label[0], torch.tensor([[0.0], [2.0]]))
    assert not label[0].requires_grad and label[1].equal(teacher[1])
    assert student.running_mean == 0 and student.momentum == 0.1


@pytest.mark.parametrize("strong_labels", [False, True])
def test_labelled_rows_get_the_strong_view_only_if_asked(strong_labels, pictures, monkeypatch):
    erased, gradients = [], Stepper.gradients

    def noting(self, labeled, unlabeled):
        erased.append(bool((labeled.views["weak"] == 0).flatten(1).any(1).all()))
        return gradients(self, labeled, unlabeled)

    monkeypatch.setattr(Stepper, "gradients", noting)
    views = {"augment": {}, "strong_augment": {"erase": 0.5}, "strong_labels": strong_labels}
    fit(pictures, target="y", **FILES | views | {"steps": 2})
    assert erased == [strong_labels] * 2


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_makes_the_same_pseudo_labels_as_the_cpu(pictures, made):
    for device in ("cpu", "cuda"):
        fit(pictures, target="y", lr=0, device=device, **BULK)
    torch.testing.assert_close(*made, atol=0.15, rtol=0)
