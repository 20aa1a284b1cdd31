"""The data set adapters and the grid."""

import hashlib
import io
import json
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import same_weights, save_image

from experiments.cells import HERE, Cell
from experiments.datasets import utkface
from experiments.datasets.camus import camus_table
from experiments.datasets.phantom import write_phantoms, write_video
from experiments.pseudo_labels import PseudoLabelWatch
from experiments.recipes import recipe, resolved
from experiments.reproduce import main, parse_arguments, plan
from experiments.tasks import TASKS
from ucvme import UserError, fit, load
from ucvme.datasets.examples import Outputs
from ucvme.datasets.video import VideoSource
from ucvme.methods import all_methods
from ucvme.training.step import lr_factor

SHARED = Path(__file__).parents[2] / "shared/data"
TINY = "encoder=small_cnn,size=16,steps=3,batch=4"


@pytest.fixture
def faces(tmp_path, monkeypatch):
    """A stand-in for UTKFace and its split list, with no faces in it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (folder := tmp_path / "data/UTKFace").mkdir(parents=True)
    names = [f"{21 + i % 40}_0_0_{i}.jpg.chip.jpg" for i in range(60)]
    for number, name in enumerate(names):
        save_image(folder / name, np.full((16, 16, 3), 4 * (number % 59), np.uint8))
    splits = ["TRAIN"] * 30 + ["VAL"] * 20 + ["TEST"] * 10
    listed = pd.DataFrame({"FileName": names, "age": 0, "SPLIT": splits}).to_csv().encode()
    (folder.parent / "FileList.csv").write_bytes(listed)
    monkeypatch.setattr(utkface, "SPLIT_SHA256", hashlib.sha256(listed).hexdigest())
    return folder.parent


@pytest.mark.skipif(not SHARED.exists(), reason="needs the authors' split files")
def test_the_labelled_subset_is_the_authors():
    table, root = utkface.utkface_table(SHARED, 1000)
    theirs = pd.read_csv(SHARED / "FileList_ssl_1000_9518.csv").set_index("FileName")
    known = theirs[(theirs.SSL_SPLIT == "LABELED") | (theirs.SPLIT != "TRAIN")]
    assert table.set_index("image").age.dropna().to_dict() == known.age.to_dict()
    assert all((root / name).exists() for name in table.image)


@pytest.mark.parametrize("suffix", ["tar.gz", "zip"])
def test_either_archive_serves_and_cannot_write_elsewhere(suffix, faces, tmp_path):
    images = {path.name: path.read_bytes() for path in (faces / "UTKFace").iterdir()}
    first = min(images)
    members = {f"UTKFace/{name}": data for name, data in images.items()}
    members |= {f"crop_part1/{first}": b"another crop", "../../escaped.jpg": b"x"}
    archive = faces / f"faces.{suffix}"
    with (
        zipfile.ZipFile(archive, "w") if suffix == "zip" else tarfile.open(archive, "w:gz") as file
    ):
        for name, data in members.items():
            if suffix == "zip":
                file.writestr(name, data)
            else:
                entry = tarfile.TarInfo(name)
                entry.size = len(data)
                file.addfile(entry, io.BytesIO(data))
    table, root = utkface.utkface_table(archive, 10)
    assert {name: (root / name).read_bytes() for name in table.image} == images
    assert not list(tmp_path.rglob("escaped.jpg"))


def test_the_split_list_is_fetched_and_verified(faces, tmp_path, monkeypatch):
    remote = (faces / "FileList.csv").rename(tmp_path / "remote.csv")
    monkeypatch.setattr(utkface, "SPLIT_URL", (tmp_path / "absent.csv").as_uri())
    with pytest.raises(UserError, match="put it beside the images"):
        utkface.utkface_table(faces, 10)
    monkeypatch.setattr(utkface, "SPLIT_URL", remote.as_uri())
    assert len(utkface.utkface_table(faces, 10)[0]) == 60
    (faces / "FileList.csv").write_bytes(remote.read_bytes() + b"\n")
    with pytest.raises(UserError, match="not the authors' split list"):
        utkface.utkface_table(faces, 10)


@pytest.mark.parametrize(
    ("task", "advice"), [("age", "UTKFace.tar.gz"), ("lvef", "Apply for EchoNet")]
)
def test_without_data_it_says_how_to_get_it(task, advice, tmp_path):
    with pytest.raises(SystemExit, match=advice):
        main([task, "--data", str(tmp_path)])


def test_a_grid_carries_on_skips_what_is_done_and_notices_a_new_recipe(faces, tmp_path, capsys):
    common = ["age", f"--data={faces}", "--scale=short", "--labels=10", "--seeds=0"]
    common += [f"--runs={tmp_path / 'runs'}", f"--results={tmp_path / 'results'}", "--methods"]
    with pytest.raises(SystemExit, match="1 of 3 runs failed"):
        main([*common, f"ucvme:{TINY}", "ucvme:encoder=resnet10t", f"supervised:{TINY}"])
    assert "Estimated time" in capsys.readouterr().out
    path, _ = sorted((tmp_path / "results").iterdir())
    record = json.loads(path.read_text())
    assert [record[k] for k in ("task", "scale", "method", "labels", "seed")] == [
        "age",
        "short",
        "supervised",
        10,
        0,
    ]
    assert record["device"] == "cpu" and record["precision"] in ("bf16", "float32")
    assert record["versions"]["torch"] == torch.__version__ and record["commit"]
    assert [record[k]["n"] for k in ("val", "test", "test_without_twins")] == [20, 10, 9]

    main([*common, f"supervised:{TINY}"])
    assert "Already done" in capsys.readouterr().out
    path.write_text(json.dumps(record | {"recipe": "an older one"}))
    main([*common, f"supervised:{TINY}", "--dry-run"])
    assert "1 runs to do" in capsys.readouterr().out


@pytest.mark.parametrize(("task", "headline", "seeds"), [("age", 1000, 6), ("lvef", 920, 5)])
def test_the_whole_grid_has_every_published_cell_and_the_headline_first(task, headline, seeds):
    cells = [(c.method, c.variant, c.labels, c.seed) for c in plan(parse_arguments([task]))]
    published = pd.read_csv(HERE / "published/errors.csv").fillna("").query("task == @task")
    wanted = {(*row, seed) for row in published.to_numpy()[:, 1:4] for seed in range(seeds)}
    assert cells[0] == ("ucvme", "", headline, 0) and len(set(cells)) == len(cells)
    assert wanted <= set(cells)


def test_the_true_ages_of_unlabelled_faces_are_never_read(faces, tmp_path, monkeypatch):
    def run(name):
        arguments = ["age", f"--data={faces}", "--scale=short", "--labels=10", "--seeds=0"]
        arguments += [f"--{flag}={tmp_path / name}" for flag in ("runs", "results")]
        main([*arguments, "--no-estimate", "--methods", f"ucvme:{TINY}"])
        return next((tmp_path / name).glob("*/model.safetensors")).parent

    honest, listed = run("honest"), (faces / "FileList.csv").read_text()
    table, root = utkface.utkface_table(faces, 10)
    for name in table.image[table.age.isna()]:
        (root / name).rename(root / f"unknown{name[2:]}")
        listed = listed.replace(f",{name}", f",unknown{name[2:]}")
    (faces / "FileList.csv").write_text(listed)
    monkeypatch.setattr(utkface, "SPLIT_SHA256", hashlib.sha256(listed.encode()).hexdigest())
    assert listed.count("unknown") == 20 and same_weights(honest, run("blind"))


def run_one(task, data, folder, *arguments):
    """The record of a grid of one cell, and its model."""
    places = [f"--data={data}", f"--runs={folder / 'runs'}", f"--results={folder / 'results'}"]
    main([task, *places, "--seeds=0", *arguments])
    (path,), (run,) = (folder / "results").iterdir(), (folder / "runs").iterdir()
    return path.name, json.loads(path.read_text()), load(run)


def test_the_best_scale_is_the_assembled_default_and_records_each_test_error(faces, tmp_path):
    (cell,) = plan(parse_arguments(["age", "--scale=best", "--seeds=0"]))
    assert cell.settings == {"method": "ensemble", "seed": 0} and cell.score_test
    quick = "--methods=ensemble:effort=quick,encoder=small_cnn,size=16"
    _, record, model = run_one("age", faces, tmp_path, "--scale=best", "--labels=20", quick)
    table, root = utkface.utkface_table(faces, 20)
    test = model.predict(table[table["split"] == "test"], root)
    errors = np.array(record["test_errors"].split(), float)
    np.testing.assert_allclose(errors, (test["prediction"] - test["age"]).abs(), atol=0.0051)


def test_the_best_scale_also_runs_on_echo_videos(tmp_path):
    write_phantoms(data := tmp_path / "echo", 12, 12, 4)
    (cell,) = plan(parse_arguments(["lvef", f"--data={data}", "--scale=best", "--seeds=0"]))
    assert cell.settings == {"method": "ensemble", "seed": 0}
    quick = "--methods=ensemble:effort=quick,encoder=small_cnn,size=16"
    name, record, _ = run_one("lvef", data, tmp_path, "--scale=best", "--labels=10", quick)
    assert name.startswith("lvef-best-ensemble") and record["test_many_clips"]["n"] == 4
    assert record["test_one_frame"]["mae"] != record["test"]["mae"]


@pytest.fixture
def hearts(tmp_path):
    """A stand-in for CAMUS: 16 training and 4 test patients, each with two clips."""
    rng, numbers = np.random.default_rng(0), np.arange(40)
    for number in numbers:
        write_video(tmp_path / f"{number}.avi", rng.integers(0, 256, (2, 16, 16), np.uint8), 25)
    rows = {"file": [f"{n}.avi" for n in numbers], "y": 30 + numbers // 2, "patient": numbers // 2}
    rows |= {"split": ["train"] * 32 + ["test"] * 8, "order": [*range(31, -1, -1), *[None] * 8]}
    pd.DataFrame(rows).to_csv(tmp_path / "table.csv", index=False)
    return tmp_path


def test_camus_validates_on_whole_training_patients(hearts):
    table, _ = camus_table(hearts, 8)
    assert list(table["split"]) == ["val"] * 4 + ["train"] * 28 + ["test"] * 8
    assert list(table.index[table["EF"].isna()]) == list(range(4, 24))
    with pytest.raises(UserError, match="has 28 training clips"):
        camus_table(hearts, 29)
    cells = plan(parse_arguments(["lvef", f"--data={hearts}", "--seeds=0"]))
    steps = {cell.method: cell.config.steps for cell in cells}
    assert steps == {"ucvme": 25 * 40, "baseline": 25 * 40, "supervised": 45 * 20}


def test_a_camus_record_is_named_apart_and_pairs_by_patient(hearts):
    name, record, model = run_one("lvef", hearts, hearts, "--labels=8", f"--methods=ucvme:{TINY}")
    test = model.predict(pd.read_csv(hearts / "table.csv")[32:], hearts)
    by_patient = (test["prediction"] - test["y"]).abs().to_numpy().reshape(4, 2).mean(1)
    assert name.startswith("camus-paper-ucvme") and record["task"] == "camus"
    assert record["test"]["per_group"]["n"] == 4
    errors = np.array(record["test_errors"].split(), float)
    np.testing.assert_allclose(errors, by_patient, atol=0.0051)


def test_figure_5_bins_the_pseudo_labels_errors_by_their_variance(tmp_path):
    labels, truth = pd.Series([1.0] * 5 + [np.nan] * 20), np.arange(25.0)
    watch = PseudoLabelWatch(labels, resolved("age", recipe("age", "paper", "baseline")), tmp_path)

    def predict(rows):  # the error is the row's number, and the variance falls with it
        return Outputs(2.0 * rows[:, None], 100.0 - rows[:, None], 0.0 * rows[:, None])

    for epoch in range(1, 31):
        watch(62 * epoch, predict)
    early, late = watch.binned(truth)
    assert (early["step"], late["step"]) == (62 * 5, 62 * 20)
    assert (early["variance"][0], early["mse"][0]) == (76.5, (24**2 + 23**2) / 2)


@pytest.mark.slow
def test_submitit_spreads_a_grid_and_reports_a_failed_run(tmp_path, monkeypatch, capsys):
    write_phantoms(tmp_path / "echo", 12, 12, 4)
    monkeypatch.chdir(HERE.parent)
    arguments = ["lvef", f"--data={tmp_path / 'echo'}", "--scale=cpu", "--labels=8", "--seeds=0"]
    arguments += [f"--{flag}={tmp_path / flag}" for flag in ("runs", "results")]
    arguments += ["--cluster=local", "--jobs=2", "--methods", "ucvme:encoder=resnet10t"]
    with pytest.raises(SystemExit, match="1 of 3 runs failed"):
        main([*arguments, f"ucvme:{TINY}", f"supervised:{TINY}"])
    assert "Submitted 2 jobs" in capsys.readouterr().out
    assert len(list((tmp_path / "results").iterdir())) == 2


@pytest.mark.parametrize("name", sorted(path.stem for path in (HERE / "recipes").glob("*-*.yaml")))
def test_every_recipe_is_valid_for_every_method(name, tmp_path):
    for method in all_methods():
        cell = Cell(*name.split("-"), method, "", 100, 0, "data", "cpu", tmp_path, tmp_path, True)
        assert cell.config.method == method


def test_the_demo_compares_both_runs(tmp_path, ucvme):
    printed = ucvme("demo", "--out", tmp_path, "--steps", 5).out
    assert "Labels only: MAE" in printed and "With unlabelled images: MAE" in printed
    assert (tmp_path / "demo.png").stat().st_size > 10_000
    assert '"n": 400' in ucvme("evaluate", tmp_path, tmp_path / ".digits/digits.csv").out


def test_the_paper_recipes_have_their_sources_values():
    def config(task, method, labels):
        return resolved(task, recipe(task, "paper", method), labels)

    assert {config(task, name, 100).precision for task in TASKS for name in all_methods()} == {
        "float32"
    }
    assert config("age", "rndb", 1000).steps == 30 * 31
    echonet = config("lvef", "supervised", 920)
    assert (echonet.batch, echonet.steps) == (20, 45 * 46)
    rates = [lr_factor(echonet, 46 * epoch) for epoch in (14, 15, 29, 30)]
    assert rates == pytest.approx([1, 0.1, 0.1, 0.01])


def test_the_papers_clips_ignore_frame_rates_and_start_at_random(tmp_path, monkeypatch):
    frames = np.broadcast_to(np.arange(0, 240, 8, np.uint8)[:, None, None], (30, 16, 16))
    for number in range(8):
        write_video(tmp_path / f"{number}.avi", frames + number, 25 if number % 2 else 50)
    table = pd.DataFrame({"video": [f"{n}.avi" for n in range(8)], "y": range(8)})
    table["split"] = ["train"] * 4 + ["val"] * 4
    read, clips = VideoSource._clips, []
    monkeypatch.setattr(VideoSource, "_clips", lambda *a: clips.append(read(*a)) or clips[-1])
    settings = recipe("lvef", "paper", "supervised", TINY + ",frames=4")
    fit(table, root=tmp_path, target="y", **settings | {"batch": 2})
    shown = torch.stack([batch for batch in clips if len(batch) == 4]).float().mean((2, 4, 5))
    np.testing.assert_allclose(shown.diff(dim=2), 16, atol=2)
    assert shown[:3, :, 0].std(0).mean() > 8  # the same videos, at three validations


def test_a_grid_needs_no_submitit():
    code = "import sys; sys.modules['submitit'] = None; import experiments.reproduce"
    subprocess.run([sys.executable, "-c", code], cwd=HERE.parent, check=True)
