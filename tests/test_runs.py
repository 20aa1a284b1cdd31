"""Run folders: refusals, faults and the saved format."""

import json
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from filelock import FileLock
from helpers import COMMAND, QUICK, flags, record, same_weights
from safetensors.torch import load_file

from ucvme import UserError, fit, load
from ucvme.cli import build_parser
from ucvme.methods.ucvme import UCVME

FIXTURES = Path(__file__).parent / "fixtures"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


@pytest.fixture(scope="module")
def finished(tables, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    fit(tables["table"], target="y", out=folder, steps=6, validations=2, **QUICK["table"])
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "run"))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--device=cuda:7", "cuda:7 is absent"),
        ("--device=tpu", "Unknown device"),
        ("--input=photo", "no column 'photo'"),
        ("--method=magic", "Choose from ucvme"),
        ("--encoder=resnet_18", "Unknown encoder"),
        ("--encoder=resnet10t", "Could not load the weights"),
        ("--encoder=r2plus1d_18", "is for video"),
        ("--align=true", "ucvme does not use it"),
        ("--frames=3", "it is for video"),
        ("--steps=0", "steps must be between"),
        ("--stpes=3", "--stpes"),
        ('--augment={"blur":1}', "Cannot augment with blur"),
    ],
)
def test_bad_settings_are_refused_before_training(flag, message, tables, tmp_path, refusal):
    assert message in refusal(
        "fit", tables["image"], "--out", tmp_path / "run", *flags("image"), flag
    )
    assert not (tmp_path / "run").exists()


def test_a_config_file_sets_flags_and_rejects_typos(tables, tmp_path, ucvme, refusal):
    (config := tmp_path / "c.yaml").write_text(
        "target: [y]\nsteps: 3\nfolds: 0\nunlabeled_weight: 2\n"
    )
    command = ["fit", tables["table"], "--out", tmp_path / "run", "--config", config]
    ucvme(*command, "--steps", 2, "--tensorboard", "true")
    saved = record(tmp_path / "run")["config"]
    assert (saved["steps"], saved["unlabeled_weight"]) == (2, 2)
    assert list((tmp_path / "run/tensorboard").glob("events.*"))
    config.write_text("stepz: 3\n")
    assert "stepz" in refusal(*command)


def test_a_repeated_flag_adds_targets():
    flags = ["fit", "t.csv", "--out=run", "--target", "a", "b", "--target", "c"]
    assert build_parser().parse_args(flags).fit.target == ["a", "b", "c"]


def test_help_loads_no_torch():
    code = "import sys, ucvme.cli; ucvme.cli.build_parser(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_no_run_is_overwritten(run, tables, tmp_path, ucvme, refusal):
    before = contents(run)
    assert "already finished" in ucvme("fit", tables["table"], "--out", run, *flags("table")).err
    assert "another seed" in refusal("fit", tables["table"], "--out", run, *flags("table", seed=1))
    other = pd.read_csv(tables["table"]).eval("y = y + 1")
    other.to_csv(tmp_path / "other.csv", index=False)
    assert "other data" in refusal("fit", tmp_path / "other.csv", "--out", run, *flags("table"))
    assert "not a run" in refusal("fit", tables["table"], "--out", tmp_path, *flags("table"))
    assert "not a run" in refusal("demo", "--out", tmp_path)
    assert "another" in refusal("demo", "--out", run)
    for out in (tables["table"], run / "model.safetensors"):
        assert "inputs" in refusal("predict", run, tables["table"], "--out", out)
    assert contents(run) == before


def test_two_processes_cannot_share_a_folder(tables, tmp_path, refusal):
    with FileLock(tmp_path / ".lock"):
        assert "Another process" in refusal(
            "fit", tables["table"], "--out", tmp_path, *flags("table")
        )


def test_a_non_finite_loss_stops_and_a_cut_off_checkpoint_is_named(tables, tmp_path, monkeypatch):
    real, calls = UCVME.labeled_terms, iter(range(1, 99))
    monkeypatch.setattr(
        UCVME,
        "labeled_terms",
        lambda *a: real(*a) | {"extra": torch.tensor(1.0) / (next(calls) != 5)},
    )
    settings = {"target": "y", "out": tmp_path, "steps": 6, "validations": 2, "folds": 0}
    with pytest.raises(UserError, match="extra loss became inf at step 5"):
        fit(tables["table"], **settings)
    checkpoint = tmp_path / "checkpoint.safetensors"
    assert all(tensor.isfinite().all() for tensor in load_file(checkpoint).values())
    with pytest.raises(UserError, match="has not finished"):
        load(tmp_path)
    checkpoint.write_bytes(checkpoint.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"checkpoint\.safetensors is missing, cut off"):
        fit(tables["table"], **settings)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda run: run.update(format_version=99), "Upgrade ucvme"),
        (
            lambda run: run["predictor"]["facts"]["settings"].update(method="os:system"),
            "Unknown method",
        ),
        (lambda run: run["config"].update(encoder={"class_path": "os.system"}), "Bad setting"),
        (lambda run: run["predictor"].update(kind="os.system"), "Import it"),
        (lambda run: run.pop("scaling"), "damaged"),
    ],
)
def test_a_strange_record_is_refused(change, message, run, tables, refusal):
    saved = record(run)
    change(saved)
    (run / "run.json").write_text(json.dumps(saved))
    assert message in refusal("evaluate", run, tables["table"])


@pytest.mark.parametrize("kind", ["table", "image", "video", "tnnr", "bulk", "adapters"])
def test_format_1_runs_still_predict_the_same(kind):
    folder = FIXTURES / "format-1"
    expected = pd.read_csv(folder / f"{kind}.csv")
    predicted = load(folder / kind, device="cpu").predict(expected.iloc[:, :-6], root=folder)
    pd.testing.assert_frame_equal(predicted[expected.columns], expected, rtol=1e-3)


def test_an_interrupted_format_1_run_resumes_or_is_left_whole(tmp_path):
    source, out = FIXTURES / "format-1/interrupted", tmp_path / "run"
    shutil.copytree(source, out)
    table = pd.read_csv(FIXTURES / "format-1/interrupted.csv")
    settings = record(out)["requested"] | {"target": "y", "out": out}
    saved = record(out)
    saved["config"]["pseudo_labels"] = "bulk"
    (out / "run.json").write_text(json.dumps(saved))
    before = contents(out)
    with pytest.raises(UserError, match="interrupted in format 1"):
        fit(table[["a", "b", "y"]], **settings)
    assert contents(out) == before
    shutil.copy(source / "run.json", out)
    resumed = fit(table[["a", "b", "y"]], **settings).predict(table[["a", "b"]])
    np.testing.assert_allclose(resumed.prediction, table.uninterrupted, rtol=1e-3)


def test_the_report_is_self_contained_and_keeps_text_as_text(tables, tmp_path):
    frame = pd.read_csv(tables["table"]).rename(columns={"y": "<script>$\\x$"})
    fit(frame, target="<script>$\\x$", method="ucvme", steps=4, out=tmp_path)
    page = (tmp_path / "report.html").read_text()
    worst = (
        pd.read_csv(tmp_path / "validation.csv")
        .eval("error = abs(label - prediction)")
        .nlargest(1, "error")
    )
    assert f"<td>{worst.name.item()}</td>" in page and "&lt;script&gt;" in page
    assert "<script" not in page and "://" not in page and page.count("data:image/png") == 5


def start(tables, out, **changes):
    command = [*COMMAND, "fit", tables["image"], "--out", out, *flags("image", **changes)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def wait_for_a_new_checkpoint(process, out):
    def stamp():
        return [path.stat().st_mtime_ns for path in out.glob("checkpoint*.safetensors")]

    before = stamp()
    while set(stamp()) <= set(before):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "folds", "kills"),
    [("ucvme", 0, 6), ("ucvme", 3, 8), ("mean_teacher", 0, 3), ("temporal_ensembling", 0, 3)],
)
def test_killed_at_random_moments_it_ends_with_the_same_weights(
    method, folds, kills, tables, tmp_path
):
    settings = {"method": method, "folds": folds, "steps": 40 if folds else 200, "validations": 20}
    assert start(tables, tmp_path / "whole", **settings).wait() == 0
    rng, out = np.random.default_rng(0), tmp_path / "killed"
    for _ in range(kills):  # saving at every step, it spends much of its time in a save
        process = start(tables, out, **settings, save_seconds=0)
        wait_for_a_new_checkpoint(process, out)
        time.sleep(rng.uniform(0, 0.1))
        process.kill()
        assert process.wait() == -signal.SIGKILL
    said = start(tables, out, **settings).communicate()[1]
    assert "Resuming at step" in said or (folds and "Training fold 1" not in said)
    assert record(out)["calibration"] == record(tmp_path / "whole")["calibration"]
    assert same_weights(tmp_path / "whole", out)
    assert contents(out).keys() == contents(tmp_path / "whole").keys()


@pytest.mark.slow
def test_ctrl_c_saves_and_a_full_disk_keeps_the_checkpoint(tables, tmp_path):
    process = start(tables, tmp_path, steps=10**6, save_seconds=0.2)
    wait_for_a_new_checkpoint(process, tmp_path)  # by the clock: the first validation is far off
    process.send_signal(signal.SIGINT)
    assert "Saved and stopped" in process.communicate(timeout=20)[1] and process.returncode == 130

    saved = (tmp_path / "checkpoint.safetensors").read_bytes()
    process = start(tables, tmp_path, steps=10**6, save_seconds=0)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (len(saved) // 2,) * 2)
    message = process.communicate()[1]
    assert process.returncode == 1 and "Could not write" in message and "Traceback" not in message
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == saved
