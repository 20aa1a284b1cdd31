"""Strangers' files, oversized inputs, and faults in the files that a command uses."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import QUICK, flags, huge_png, same_weights, write_images, write_videos

from ucvme import fit
from ucvme.datasets.tables import MAX_BYTES
from ucvme.training.step import Stepper

# The cap is set once the libraries are in: what they reserve differs between machines.
CAPPED = """
import resource, sys, ucvme.cli, ucvme.fitting
used = int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30,) * 2)
ucvme.cli.main(sys.argv[1:])
"""


class Tripwire:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(("kind", "encoder"), [("image", "resnet18"), ("video", "r2plus1d_18")])
def test_a_weights_file_executes_nothing(kind, encoder, tables, tmp_path, refusal):
    torch.save({"weight": Tripwire(tmp_path / "ran")}, weights := tmp_path / "weights.pth")
    settings = flags(kind, encoder=encoder, weights=str(weights))
    assert "Could not load" in refusal("fit", tables[kind], "--out", tmp_path / "run", *settings)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("oversized", ["pixels", "image file", "frames", "table file"])
def test_limits_refuse_under_a_memory_cap(oversized, tmp_path):
    table, path = tmp_path / "t.csv", tmp_path / ("x.avi" if oversized == "frames" else "x.png")
    table.write_text(f"path,y\n{path.name},1\n")
    if oversized == "frames":
        write_videos(tmp_path, 1)
        video = bytearray((tmp_path / "0.avi").read_bytes())
        length = video.index(b"strh") + 40  # the stream header's count of frames
        video[length : length + 4] = (10**7).to_bytes(4, "little")
        path.write_bytes(video)
    else:
        path.write_bytes(huge_png(11_000))
    if oversized.endswith("file"):
        os.truncate(table if oversized == "table file" else path, MAX_BYTES + 1)  # sparse
    command = [sys.executable, "-c", CAPPED, "fit", table, "--target=y", "--out", tmp_path / "run"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "over the limit" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(("kind", "write"), [("image", write_images), ("video", write_videos)])
def test_a_file_that_vanishes_mid_run_changes_nothing(kind, write, tmp_path, ucvme, monkeypatch):
    files = write(tmp_path, 30)
    pd.DataFrame(files).to_csv(table := tmp_path / "t.csv", index=False)
    ucvme("fit", table, "--out", tmp_path / "whole", *flags(kind))
    real_step = Stepper.__call__

    def deleting_step(self, step, *batches):
        for name in files["path"]:
            (tmp_path / name).unlink(missing_ok=True)
        return real_step(self, step, *batches)

    monkeypatch.setattr(Stepper, "__call__", deleting_step)
    ucvme("fit", table, "--out", tmp_path / "robbed", *flags(kind))
    assert same_weights(tmp_path / "whole", tmp_path / "robbed")


def test_a_failed_predict_leaves_the_old_output_whole(tables, tmp_path, refusal, monkeypatch):
    fit(tables["table"], target="y", out=tmp_path / "run", steps=2, **QUICK["table"])
    (out := tmp_path / "p.csv").write_text("earlier predictions")

    def half_written(frame, path, **options):
        Path(path).write_text("a,b")
        raise OSError("No space left on device")

    monkeypatch.setattr(pd.DataFrame, "to_csv", half_written)
    assert "No space left" in refusal("predict", tmp_path / "run", tables["table"], "--out", out)
    assert out.read_text() == "earlier predictions"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["p.csv", "run"]
