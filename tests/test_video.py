import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pydicom.examples
import pytest
import torch
import torchvision
from helpers import QUICK, flags
from scipy import integrate

from experiments.datasets.echonet import echonet_table
from experiments.datasets.phantom import Ventricle, write_phantoms, write_video
from experiments.tasks import clinical_scores
from ucvme import UserError, fit
from ucvme.datasets.video import VideoSource
from ucvme.datasets.video_files import CachedVideo, decode_video
from ucvme.files import cache_folder
from ucvme.models.video import r2plus1d_18


def write_clock(path, seconds, fps, codec="MJPG", shape=(16, 16)):
    """Each frame's grey level is its time in hundredths of a second."""
    levels = (100 * np.arange(round(seconds * fps)) / fps).astype(np.uint8)
    write_video(
        path, np.broadcast_to(levels[:, None, None], (len(levels), *shape)).copy(), fps, codec
    )
    return path


@pytest.fixture(scope="module")
def run(tables, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    fit(tables["video"], target="y", steps=100, out=folder, **QUICK["video"])
    return folder


def test_clips_span_the_same_time_and_short_videos_are_padded(tmp_path):
    paths = [
        write_clock(tmp_path / "50.avi", 2, 50),
        write_clock(tmp_path / "25.avi", 2, 25, shape=(768, 1024)),
        write_clock(tmp_path / "50.mp4", 2, 50, "mp4v"),
        write_clock(tmp_path / "short.avi", 0.5, 50),
    ]
    source = VideoSource(paths, size=8, frames=5, frame_step=10)
    source.use(source.learn_spec(np.array([0])))
    times = source.read(np.arange(4))[..., 3:5, :].float().mean((1, 3, 4)).numpy()
    np.testing.assert_allclose(times[:3], [[60, 80, 100, 120, 140]] * 3, atol=4)
    np.testing.assert_allclose(times[3], [0, 20, 40, 99, 99], atol=2)
    assert list(source.starts(0, 3)) == [10, 30, 50] and len(source.starts(0)) == 60


def test_motion_is_learned_and_the_clips_are_recorded(run, tables, ucvme):
    scores = json.loads(ucvme("evaluate", run, tables["video"], "--clips", "all").out)
    assert scores["clips"] == "all" and scores["r2"] > 0.6


def test_the_cache_notices_a_changed_file_and_recovers_from_damage(tmp_path, ucvme):
    path = write_clock(tmp_path / "v.avi", 1, 50)
    first = CachedVideo.open(path, 8)
    written = first.entry.stat().st_mtime_ns
    assert CachedVideo.open(path, 8).entry.stat().st_mtime_ns == written
    assert cache_folder().stat().st_mode & 0o077 == 0
    frames = first.frames(np.arange(50))
    os.truncate(first.entry, 500)
    np.testing.assert_array_equal(first.frames(np.arange(50)), frames)

    second = CachedVideo.open(write_clock(path, 2, 50), 8)
    assert second.length == 100
    ucvme("clear-cache")
    assert not second.entry.exists()
    path.unlink()
    with pytest.raises(UserError, match="vanished"):
        second.frames(np.arange(3))


def test_cut_off_empty_and_overlong_videos_are_refused(run, tmp_path, refusal, monkeypatch):
    whole = write_clock(tmp_path / "cut.avi", 2, 50).read_bytes()
    (tmp_path / "cut.avi").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "empty.mp4").touch()
    write_clock(tmp_path / "long.avi", 2.5, 50)
    monkeypatch.setattr("ucvme.datasets.source.MAX_FRAMES", 110)
    message = refusal("predict", run, tmp_path, "--out", tmp_path / "p.csv")
    assert (
        "of 100 frames" in message and "empty.mp4 (empty" in message and "limit of 110" in message
    )


def test_a_real_dicom_loop(run, tmp_path, ucvme):
    path = shutil.copy(pydicom.examples.get_path("ybr_color"), tmp_path / "loop.dcm")
    frames, fps, _ = decode_video(path, 32)
    assert len(frames) == 30 and fps == pytest.approx(30, abs=0.01)
    assert frames[0, 16, 0].max() < 20  # black, which unconverted YBR would show as 0, 128, 128
    ucvme("predict", run, tmp_path, "--out", tmp_path / "p.csv")
    row = pd.read_csv(tmp_path / "p.csv").iloc[0]
    assert row.path == "loop.dcm" and row.unfamiliar and np.isfinite(row.prediction)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_clips(tables, tmp_path):
    fit(
        tables["video"],
        target="y",
        steps=1,
        out=tmp_path / "run",
        **QUICK["video"] | {"size": 112, "frames": 16},
    )
    code = "import ucvme, sys; ucvme.load(sys.argv[1], clips='all').predict(sys.argv[2]);"
    code += "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    peaks = {}
    for length in (200, 2000):
        (folder := tmp_path / str(length)).mkdir()
        write_video(folder / "v.avi", np.zeros((length, 112, 112), np.uint8), 50)
        peaks[length] = 1024 * int(
            subprocess.check_output([sys.executable, "-c", code, tmp_path / "run", folder])
        )
    print(peaks)
    assert peaks[2000] - 1800 * 112 * 112 * 3 < 1.1 * peaks[200]


def test_phantoms_have_echonets_layout_and_train_from_it(tmp_path, ucvme):
    write_phantoms(tmp_path, 8, 3, 2)
    listed = pd.read_csv(tmp_path / "FileList.csv")
    assert ",".join(listed) == "FileName,EF,ESV,EDV,FrameHeight,FrameWidth,FPS,NumberOfFrames,Split"
    frames, fps, _ = decode_video(tmp_path / "Videos" / f"{listed.FileName[0]}.avi", 112)
    assert (len(frames), fps) == (listed.NumberOfFrames[0], listed.FPS[0])
    table, _ = echonet_table(tmp_path, 5)
    assert table.groupby("split").EF.count().to_dict() == {"train": 5, "val": 3, "test": 2}

    listed.loc[::2, "FileName"] += ".avi"
    listed.assign(FrameHeight=768).to_csv(tmp_path / "FileList.csv", index=False)
    ucvme("fit", tmp_path / "FileList.csv", "--out", tmp_path / "run", *flags("video", target="EF"))
    assert '"n": 2' in ucvme("evaluate", tmp_path / "run", tmp_path / "FileList.csv").out


def test_a_phantoms_volume_is_the_integral_of_its_outline():
    half_ellipsoid = Ventricle(length=50, radius=12, bluntness=2, squeeze=0.3, shortening=0.2)
    integral = integrate.quad(lambda d: np.pi * 144 * (1 - (1.4 * d - 1) ** 2) * 50, 0, 1)[0]
    assert half_ellipsoid.volume(0.5) == pytest.approx(integral * 0.16**3, rel=1e-3)
    assert half_ellipsoid.volume(1) / half_ellipsoid.volume(0) == pytest.approx(np.exp(-0.8))


def test_kinetics_weights_load_from_a_file_or_torchvision_or_fail_clearly(tmp_path, monkeypatch):
    state = torchvision.models.video.r2plus1d_18().state_dict()
    torch.save(state, tmp_path / "kinetics.pth")
    download = "torchvision.models._api.load_state_dict_from_url"
    monkeypatch.setattr(download, lambda *_, **__: state)
    for weights in (str(tmp_path / "kinetics.pth"), None):
        stages, _ = r2plus1d_18(True, weights)
        assert stages[3][1].conv2[0][3].weight.equal(state["layer4.1.conv2.0.3.weight"])

    def offline(*_, **__):
        raise OSError("unreachable")

    monkeypatch.setattr(download, offline)
    with pytest.raises(UserError, match=r"unreachable\nDownload https://.* --weights"):
        r2plus1d_18(True, None)


def test_clinical_scores():
    scores = clinical_scores(np.array([30, 45, 55, 60.0]), np.array([36, 51, 49, 58.0]))
    expected = {"bias": 1, "lower_limit": 1 - 1.96 * 6, "upper_limit": 1 + 1.96 * 6}
    assert scores == pytest.approx(expected | {"auc_under_40": 1, "auc_under_50": 0.75})
