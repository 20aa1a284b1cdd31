import os

os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side; set before torch starts
os.environ["HF_HUB_OFFLINE"] = "1"

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import feature_frame, write_images, write_videos

from ucvme.cli import main
from ucvme.learners.finetune import Finetune


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tables(tmp_path_factory):
    """A small table of each kind, with target `y`: 40 labelled rows and 20 unlabelled."""
    folder = tmp_path_factory.mktemp("data")
    features = feature_frame(60)
    frames = {
        "table": features,
        "image": pd.DataFrame(write_images(folder, 60)),
        "video": pd.DataFrame(write_videos(folder, 60)),
    }
    for kind, frame in frames.items():
        frame.loc[40:, "y"] = np.nan
        frame.to_csv(folder / f"{kind}.csv", index=False)
    return {kind: folder / f"{kind}.csv" for kind in frames}


@pytest.fixture
def tiny_encoders():
    from stand_ins import standing_in  # timm is slow to import

    with standing_in():
        yield


@pytest.fixture
def brief_training(monkeypatch):
    def briefly(self, *given, learn=Finetune.learn):
        return learn(replace(self, config=replace(self.config, steps=3)), *given)

    monkeypatch.setattr(Finetune, "learn", briefly)


@pytest.fixture
def ucvme(capsys):
    """Run the command line. Returns what it printed."""

    def run(*arguments):
        capsys.readouterr()
        main([str(argument) for argument in arguments])
        return capsys.readouterr()

    return run


@pytest.fixture
def refusal(ucvme, capsys):
    """Run a command that must fail with a short message before training. Returns the message."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            ucvme(*arguments)
        printed = capsys.readouterr().err
        assert stop.value.code
        assert "Training" not in printed
        message = stop.value.code if isinstance(stop.value.code, str) else printed
        assert len(message.strip().splitlines()) <= 2
        return message

    return run
