"""Runs that name no method, with tiny encoders in place of the published ones."""

import json
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_exported, feature_frame, pixels_of, record, same_weights, write_images
from safetensors.torch import load_file

from experiments.datasets.phantom import write_video
from ucvme import fit, load
from ucvme.datasets.batches import Standardize
from ucvme.datasets.images import ImageSource
from ucvme.datasets.source import InputSpec
from ucvme.inference.run_folder import OWN_FILES
from ucvme.learners import ensemble, frozen, large
from ucvme.learners.base import Place
from ucvme.learners.finetune import Finetune
from ucvme.models.adapters import Adapted
from ucvme.models.images import PatchEmbedding
from ucvme.predictors.base import Workshop
from ucvme.predictors.network import Network
from ucvme.recipes import members
from ucvme.recipes.resolve import Facts, resolve
from ucvme.reporting.account import account
from ucvme.training.step import Stepper

pytestmark = pytest.mark.usefixtures("tiny_encoders")
SMALL = {"target": "y", "size": 16, "precision": "float32"}
BRIEF = SMALL | {"steps": 2, "folds": 2, "augment": {"flip": 0.5}, "strong_augment": {}}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Twelve patients, each with two labelled pictures and an unlabelled one."""
    folder = tmp_path_factory.mktemp("pictures")
    frame = pd.DataFrame(write_images(folder, 36)).assign(patient_id=np.arange(36) // 3)
    return frame.assign(path=f"{folder}/" + frame.path, y=frame.y.mask(frame.index % 3 == 2))


@pytest.fixture
def even_shares(monkeypatch):
    """Networks of two steps earn no share, and would be neither saved nor exported."""

    def fit_mix(*evidence, real=ensemble.fit_mix):
        mix = real(*evidence)
        even = torch.full_like(mix["shares"], 1 / len(mix["shares"]))
        return mix | {"shares": even, "pull": 0 * mix["pull"]}

    monkeypatch.setattr(ensemble, "fit_mix", fit_mix)


@pytest.fixture
def trainings(monkeypatch):
    """For each network: its stage, its fold, the rows of each step, and its final weights."""
    seen, learn, step = [], Finetune.learn, Stepper.__call__

    def noting_rows(self, number, drawn):
        halves = [drawn[half] for half in ("labeled", "unlabeled") if half in drawn]
        seen[-1]["steps"].append(torch.cat(halves).numpy())
        return step(self, number, drawn)

    def noting_weights(self, examples, place):
        seen.append({"stage": place.title, "fold": examples.fold, "steps": []})
        network = learn(self, examples, place)
        seen[-1]["weights"] = torch.cat([p.detach().flatten() for p in network.parameters()])
        return network

    monkeypatch.setattr(Stepper, "__call__", noting_rows)
    monkeypatch.setattr(Finetune, "learn", noting_weights)
    return seen


def test_no_held_out_label_or_patient_reaches_a_folds_network_or_its_student(
    pictures, trainings, even_shares, monkeypatch
):
    # The weights of the kernel's few blocks are chosen on every label, so they are held here.
    fixed = lambda kernels, _: (torch.ones(len(kernels)).double(), torch.tensor(-1.0))  # noqa: E731
    monkeypatch.setattr(frozen, "kernel_weights", fixed)
    settings = BRIEF | {"target_center": 120, "target_scale": 45}
    seen = fit(pictures, **settings).seen
    held, count = seen.positions[seen.folds == 0], len(trainings)
    patients = np.flatnonzero(pictures.patient_id.isin(pictures.patient_id[held]))
    spoiled = pictures.assign(y=pictures.y.mask(pictures.index.isin(held), 240 - pictures.y))
    fit(spoiled, **settings)
    again = {each["stage"]: each["weights"] for each in trainings[count:]}
    for each in trainings[:count]:
        rows = np.concatenate(each["steps"])
        assert np.isin(rows, patients).any() == (each["fold"] != 0), each["stage"]
        assert again[each["stage"]].equal(each["weights"]) == (each["fold"] == 0), each["stage"]
    in_fold = [np.concatenate(each["steps"]) for each in trainings if each["fold"] == 0]
    assert pictures.y[np.concatenate(in_fold)].isna().any()  # so a student was among them


def test_the_control_takes_the_same_steps_and_reads_no_unlabelled_row(
    pictures, trainings, even_shares, monkeypatch
):
    unlabeled, read, real = np.flatnonzero(pictures.y.isna()), [], ImageSource.read
    monkeypatch.setattr(ImageSource, "read", lambda s, r, *a: read.extend(r) or real(s, r, *a))
    control = fit(pictures, unlabeled_weight=0, **BRIEF)
    assert read and not np.isin(read, unlabeled).any()
    budget = [(each["stage"], len(each["steps"])) for each in trainings]
    trainings.clear()
    ours = fit(pictures, **BRIEF)
    assert [(each["stage"], len(each["steps"])) for each in trainings] == budget
    used = np.intersect1d(np.concatenate(trainings[-1]["steps"]), unlabeled)
    assert ours.record.result["unlabeled_used"] == len(used) > 0
    assert control.record.result["unlabeled_used"] == 0


def test_quick_effort_trains_no_network_and_says_that_it_used_no_unlabelled_row(
    tables, trainings, tmp_path, ucvme
):
    command = ["fit", tables["image"], "--target=y", "--size=16", "--effort=quick", "--out"]
    said = ucvme(*command, tmp_path).err
    assert not trainings and "none of the 20 unlabelled" in said
    truth = pd.DataFrame(write_images(tmp_path, 60))[40:]
    assert load(tmp_path).evaluate(truth, root=tmp_path)["r2"] > 0.9


@pytest.mark.parametrize(
    "flags",
    [
        ["--effort=quick", "--steps=5"],
        ["--effort=quick", "--method=ucvme"],
        ["--effort=quick", "--folds=0"],
        ["--method=ensemble", "--lr=0.1"],
    ],
)
def test_a_flag_that_no_member_would_read_is_refused(flags, tables, tmp_path, refusal):
    message = refusal("fit", tables["image"], "--target=y", "--out", tmp_path / "run", *flags)
    assert flags[1].split("=")[0] in message and "cannot apply" in message


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({}, "ensemble"),
        ({"steps": 5, "size": 32, "unlabeled_weight": 0}, "ensemble"),
        ({"method": "supervised"}, "supervised"),
        ({"encoder": "small_cnn"}, "ucvme"),
        ({"lr": 0.01}, "ucvme"),
        ({"folds": 0}, "ucvme"),
    ],
)
def test_a_flag_of_one_network_trains_one_network(settings, method):
    assert resolve(settings, Facts("image", 100)).config.method == method


def assert_reloads_and_exports(model, run, table, inputs):
    expected = model.predict(table)
    assert expected.prediction.std() > 1
    pd.testing.assert_frame_equal(load(run).predict(table), expected)
    load(run).export(exported := run.parent / "model.onnx")
    assert_exported(exported, inputs, expected)


def shapes(run):
    assert {path.name for path in run.iterdir()} - {".lock"} == set(OWN_FILES)
    return {name: x.shape for name, x in load_file(run / "model.safetensors").items()}


@pytest.mark.slow
def test_an_image_run_reloads_and_exports(pictures, even_shares, tmp_path):
    model = fit(pictures, out=(run := tmp_path / "run"), **BRIEF)
    kinds = json.dumps(record(run)["predictor"])
    assert '"Kernel"' in kinds and '"Network"' in kinds
    assert_reloads_and_exports(model, run, pictures, {"input": pixels_of(model, pictures.path)})


@pytest.mark.parametrize("kind", ["image", "video"])
def test_nothing_is_saved_for_each_row(kind, tables, even_shares, tmp_path):
    frame = pd.read_csv(tables[kind])
    for name, rows in {"many": frame, "few": frame[20:50]}.items():
        fit(rows, root=tables[kind].parent, out=tmp_path / name, **BRIEF)
    many, few = shapes(tmp_path / "many"), shapes(tmp_path / "few")
    shared = [name for name in many if name in few and name.startswith("members.")]
    assert any("slopes" in name for name in shared) and any("heads" in name for name in shared)
    assert [many[name] for name in shared] == [few[name] for name in shared]


def test_a_table_run_on_a_skewed_target_reloads_exports_and_holds_no_row(even_shares, tmp_path):
    x = np.random.default_rng(0).normal(size=(50, 12)).round(2)
    frame = pd.DataFrame(x).add_prefix("x").assign(y=10 * np.exp(x[:, 0]))
    model = fit(frame, target="y", folds=2, out=(run := tmp_path / "run"))
    kinds = json.dumps(record(run)["predictor"])
    assert all(f'"{kind}"' in kinds for kind in ("Kernel", "Forest", "Exponential"))
    assert_reloads_and_exports(model, run, frame, {"input": x})
    assert not any({50, 25} & set(shape) for shape in shapes(run).values())


@pytest.mark.slow
@pytest.mark.parametrize("frames", [2, 2000])
def test_a_video_run_learns_change_reloads_and_exports(frames, even_shares, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"path": [f"{tmp_path}/{n}.avi" for n in range(24)]})
    table["y"] = rng.uniform(5, 80, 24)
    for path, swing in table.itertuples(index=False):
        levels = 128 + swing * np.cos(np.arange(frames) * (np.pi if frames == 2 else 0.7))
        clip = rng.normal(levels[:, None, None], 4, (frames, 16, 16)).clip(0, 255)
        write_video(Path(path), clip.astype(np.uint8), 50)
    table.loc[20:, "y"] = np.nan
    model = fit(table, out=(run := tmp_path / "run"), clips=1, **BRIEF)
    assert min(member["mae"] for member in model.record.result["members"]) < 8  # a guess gives 20
    assert 2 <= model.record.inputs.shape[1] <= min(frames, 64)
    assert_reloads_and_exports(model, run, table, {"input": pixels_of(model, table.path)})


@pytest.mark.parametrize("frames", [2, 12])
def test_a_small_change_is_read_against_any_background(frames, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"path": [f"{tmp_path}/{n}.avi" for n in range(60)]})
    table["y"] = rng.uniform(2, 20, 60)
    for path, swing in table.itertuples(index=False):
        still = np.kron(rng.uniform(40, 215, (4, 4)), np.ones((8, 8)))
        pattern = np.kron(rng.choice([-1, 1], (4, 4)), np.ones((8, 8)))
        clip = still + swing * pattern * np.cos(np.arange(frames) * np.pi)[:, None, None]
        write_video(Path(path), clip.astype(np.uint8), 50)
    result = fit(table, target="y", size=32, effort="quick").record.result
    assert result["val"]["mae"] < 0.5  # a guess gives 4.5


def test_a_short_clips_network_sees_its_mean_and_its_change_at_its_own_size(tmp_path):
    settings = members.first_round(members.SMALL, "video", 100, 2) | {"frames": 2}
    config = resolve({}, Facts("video", 100), settings).config
    spec, seen = InputSpec("video", (3, 2, 128, 128), [0.5] * 3, [0.25] * 3), []
    network = Network(settings=asdict(config), task={"low": [0], "high": [1], "rows": 1})
    network.build(Workshop(spec, load_pretrained=False)).eval()
    stem = next(layer for layer in network.modules() if isinstance(layer, torch.nn.Conv2d))
    stem.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0]))
    network(torch.tensor([-1.0, 2.0])[:, None, None].expand(1, 3, 2, 128, 128))
    # The pixels are 0.25 and 1, and ImageNet's red is 0.485 ± 0.229.
    expected = torch.tensor([0.625 - 0.485, 0.75])[:, None, None].expand(2, 96, 96) / 0.229
    torch.testing.assert_close(torch.stack(seen)[:, 0], expected)


@pytest.mark.parametrize("settings", [{"effort": "quick"}, {"encoder": "small_cnn", "steps": 40}])
def test_columns_beside_pictures_are_used_only_if_named(settings, tmp_path):
    frame = pd.DataFrame(write_images(tmp_path, 100)).assign(dose=np.arange(100) % 4 * 0.5)
    frame = frame.assign(path=f"{tmp_path}/" + frame.path, y=frame.y + 80 * frame.dose)
    train, new, run = frame[:70], frame[70:], tmp_path / "run"
    without = fit(train, **SMALL | settings)
    assert without.predict(new[["path"]]).prediction.equals(without.predict(new).prediction)
    model = fit(train, features="dose", out=run, **SMALL | settings)
    assert model.evaluate(new)["mae"] < 15 < 30 < without.evaluate(new)["mae"]
    held_out = pd.read_csv(run / "validation.csv")
    assert (held_out.label - held_out.prediction).abs().mean() < 25
    if "effort" in settings:
        inputs = {"input": pixels_of(model, new.path), "columns": new[["dose"]]}
        assert_reloads_and_exports(model, run, new, inputs)


def test_held_out_errors_on_noise_are_no_smaller_than_later_ones():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 31))).add_prefix("x")
    result = fit(frame, target="x30", effort="quick").record.result
    assert result["val"]["mae"] > 0.97 * (frame.x30 - frame.x30.median()).abs().mean()


@pytest.mark.parametrize("kind", ["table", "image"])
def test_stopped_after_any_stage_it_ends_with_the_same_weights(
    kind, pictures, even_shares, trainings, tmp_path, monkeypatch
):
    table, settings = pictures, BRIEF
    if kind == "table":
        table, settings = feature_frame(40), {"target": "y", "folds": 2, "steps": 2}
    fit(table, out=tmp_path / "whole", **settings)
    count, discard, stops = len(trainings), Place.discard, 0

    def stopping(self, but=None):
        discard(self, but)
        if but:
            raise KeyboardInterrupt

    monkeypatch.setattr(Place, "discard", stopping)
    while not (tmp_path / "stopped/model.safetensors").exists():
        with suppress(KeyboardInterrupt):
            fit(table, out=tmp_path / "stopped", **settings)
        stops += 1
    assert stops > 5 and len(trainings) == 2 * count
    assert same_weights(tmp_path / "whole", tmp_path / "stopped")
    assert record(tmp_path / "whole")["calibration"] == record(tmp_path / "stopped")["calibration"]


@pytest.mark.slow
def test_killed_within_folds_it_ends_with_the_same_predictions(pictures, tmp_path):
    pictures.to_csv(table := tmp_path / "table.csv", index=False)
    command = [sys.executable, Path(__file__).with_name("stand_ins.py"), "fit", table]
    command += ["--target=y", "--size=16", "--steps=30", "--folds=2", "--out"]
    subprocess.run([*command, whole := tmp_path / "whole"], check=True)
    command += [killed := tmp_path / "killed", "--save-seconds=0"]
    for stage in ("*fold-2", "student.fold-1"):
        process = subprocess.Popen(command)
        while not any(killed.glob(f"checkpoint.{stage}*")):
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert "Resuming at step" in subprocess.run(command, capture_output=True, text=True).stderr
    # Each member's error, so that a network which earns no share is compared too.
    assert record(killed)["result"]["members"] == record(whole)["result"]["members"]
    assert same_weights(whole, killed)


def fit_with_clip(pictures, monkeypatch, tmp_path, errors, leader="CLIP"):
    """A run in which CLIP trains, and the blends that it chooses among have these errors."""
    trained, learn = {}, Finetune.learn

    def noting(self, examples, place):
        trained[place.title] = learn(self, examples, place)
        trained[place.title, "start"] = self.start
        return trained[place.title]

    def off_by(error, fit, examples):
        fit.held_out[0] = torch.from_numpy(examples.targets[examples.judged]) + error
        return fit

    def clip(self, shares, examples, place, real=large.Large.fit_if_backed):
        fit = real(self, shares, examples, place)["CLIP"]
        return {"CLIP": off_by(0.01 if leader == "CLIP" else 9.0, fit, examples)}

    def choose(blends, examples, real=large.first_good):
        pairs = zip(errors, blends, strict=True)
        return real([off_by(error, blend, examples) for error, blend in pairs], examples)

    monkeypatch.setattr(large, "BACKING", 0)
    monkeypatch.setattr(Finetune, "learn", noting)
    monkeypatch.setattr(large.Large, "fit_if_backed", clip)
    monkeypatch.setattr(large, "first_good", choose)
    fit(pictures, out=tmp_path, **BRIEF | {"steps": 6})
    return load(tmp_path), trained


@pytest.mark.parametrize(
    ("errors", "kept"),
    [((1.01, 1.0, 1.0), None), ((1.1, 1.01, 1.0), "CLIP"), ((1.1, 1.1, 1.0), "frozen CLIP")],
)
def test_a_prediction_passes_through_clip_once_at_most(
    errors, kept, pictures, even_shares, monkeypatch, tmp_path
):
    model, trained = fit_with_clip(pictures, monkeypatch, tmp_path, errors)
    passes = []
    assert [name for name in model.predictor.members if "CLIP" in name] == [kept] * bool(kept)
    for module in model.predictor.modules():
        if isinstance(module, PatchEmbedding):
            module.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0])))
    model.predict(pictures[:3])
    assert sum(passes) == 3 * bool(kept)
    assert ("merged CLIP" in trained) == (kept == "CLIP")


def test_the_folds_clip_networks_are_merged_and_go_on_with_every_label(
    pictures, even_shares, trainings, monkeypatch, tmp_path
):
    def adapters(network):
        return next(layer.up for layer in network.modules() if isinstance(layer, Adapted))

    model, trained = fit_with_clip(pictures, monkeypatch, tmp_path, (1.1, 1.0, 1.0))
    folds = [trained[f"CLIP, fold {number} of 2"] for number in (1, 2)]
    merged, last = trained["merged CLIP", "start"], trained["merged CLIP"]
    first, second = map(adapters, folds)
    assert not first.allclose(second)
    torch.testing.assert_close(adapters(merged), (first + second) / 2)
    x = Standardize(model.record.inputs)(torch.as_tensor(pixels_of(model, pictures.dropna().path)))
    theirs = torch.stack([network(x)[0] for network in folds]).mean(0)
    torch.testing.assert_close(*(torch.std_mean(y) for y in (merged(x)[0], theirs)))

    assert set(np.concatenate(trainings[-1]["steps"])) == set(pictures.dropna().index)
    assert not adapters(last).allclose(adapters(merged))
    assert adapters(model.predictor.members["CLIP"]).equal(adapters(last))
    layers = [m for net in (*folds, last) for m in net.modules() if isinstance(m, Adapted)]
    assert len({layer.fixed.weight.data_ptr() for layer in layers}) == 4  # one block, held once


@pytest.mark.parametrize("leader", ["CLIP", "ResNet-18"])
def test_there_is_a_student_unless_clip_is_the_best_network(
    leader, pictures, even_shares, monkeypatch, tmp_path
):
    read, real = [], ImageSource.read
    monkeypatch.setattr(ImageSource, "read", lambda s, r, *a: read.extend(r) or real(s, r, *a))
    model, trained = fit_with_clip(pictures, monkeypatch, tmp_path, (1.1, 1.0, 1.0), leader)
    has_student, said = leader != "CLIP", " ".join(account(model.record))
    assert ("student, fold 1 of 2" in trained) == ("student pair" in trained) == has_student
    assert pictures.y[read].isna().any() == has_student
    assert ("ResNet-18 student" in model.predictor.members) == has_student
    assert ("learned from 12 of the 12" in said) == has_student
    assert ("none of the 12 unlabelled rows. Its best network is CLIP" in said) != has_student


def test_a_student_without_a_share_trains_no_pair(pictures, trainings, monkeypatch):
    def only_the_first(*evidence, real=ensemble.fit_mix):
        mix = real(*evidence)
        return mix | {"shares": torch.eye(len(mix["shares"]))[:, :1]}

    monkeypatch.setattr(ensemble, "fit_mix", only_the_first)
    assert fit(pictures, **BRIEF).record.result["unlabeled_used"] == 0
    assert trainings[-1]["stage"] == "student, fold 2 of 2"
