import json
import subprocess

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from helpers import COMMAND, QUICK, feature_frame

from ucvme import fit
from ucvme.datasets.images import decode_image
from ucvme.inference.export import OUTPUTS


def assert_same_as_predict(run, inputs, expected, ucvme):
    ucvme("export", run, "--coverage", 0.8)
    session = onnxruntime.InferenceSession(run / "model.onnx")
    for name, values in zip(
        OUTPUTS, session.run(None, {"input": inputs.astype(np.float32)}), strict=True
    ):
        np.testing.assert_allclose(values[:, 0], expected[name], rtol=1e-3, atol=1e-3)
    return session


@pytest.mark.parametrize("method", ["ucvme", "ssdpkl"])
def test_a_table_model(method, tmp_path, ucvme):
    frame = feature_frame(60).assign(site=["a", "b", "c"] * 20)
    frame.loc[::7, "a"] = np.nan
    model = fit(frame, target="y", method=method, steps=20, folds=0, out=tmp_path)
    inputs = np.c_[frame.a, frame.b, np.arange(60) % 3]
    session = assert_same_as_predict(tmp_path, inputs, model.predict(frame, coverage=0.8), ucvme)
    metadata = session.get_modelmeta().custom_metadata_map
    assert metadata["columns"].split("\n") == ["a", "b", "site"]
    assert json.loads(metadata["preprocessing"])["columns"][2]["categories"] == ["a", "b", "c"]
    assert (json.loads(metadata["targets"]), json.loads(metadata["coverage"])) == (["y"], 0.8)


@pytest.mark.parametrize(
    "settings",
    [
        {"inference": "sampled", "draws": 2},
        {"encoder": "test_vit", "pretrained": False, "adapter_rank": 2, "token_drop": 0.5},
    ],
    ids=["dropout draws", "adapters"],
)
def test_an_image_model(settings, tables, tmp_path, ucvme):
    model = fit(tables["image"], target="y", steps=10, out=tmp_path, **QUICK["image"] | settings)
    paths = [tables["image"].parent / name for name in pd.read_csv(tables["image"]).path]
    inputs = np.stack([decode_image(path, 16)[0] for path in paths]).transpose(0, 3, 1, 2) / 255
    assert_same_as_predict(tmp_path, inputs, model.predict(tables["image"], coverage=0.8), ucvme)


def test_dates_and_missing_codes(tmp_path, ucvme):
    days = 18_000 + 11 * np.arange(60)
    frame = feature_frame(60).assign(seen=pd.to_datetime(days, unit="D"))
    frame.loc[::7, "a"] = -999
    model = fit(frame, target="y", method="supervised", steps=20, folds=0, out=tmp_path)
    expected = model.predict(frame, coverage=0.8)
    assert_same_as_predict(tmp_path, np.c_[frame.a, frame.b, days], expected, ucvme)


def test_an_assembled_table_model_keeps_its_bounds(tmp_path, ucvme):
    frame = feature_frame(80).eval("y = y.clip(6.001, 13.999)")
    expected = fit(frame, target="y", bounds=[6, 14], out=tmp_path).predict(frame, coverage=0.8)
    assert (expected.lower.min(), expected.upper.max()) == (6, 14)
    assert_same_as_predict(tmp_path, np.c_[frame.a, frame.b], expected, ucvme)


def test_an_assembled_image_model_is_exported_quietly_and_describes_its_input(tables, tmp_path):
    encoder = {"encoder": "resnet10t", "pretrained": False, "size": 16}
    model = fit(tables["image"], target="y", effort="quick", out=tmp_path, **encoder)
    said = subprocess.run(
        [*COMMAND, "export", tmp_path], capture_output=True, text=True, check=True
    )
    assert said.stdout + said.stderr == f"Wrote {tmp_path / 'model.onnx'}.\n"
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    layout, white = (
        json.loads(metadata["input_layout"]),
        json.loads(metadata["preprocessing"])["white"],
    )
    assert layout["input"]["axes"] == ["batch", "bands", "height", "width"]
    pixels = decode_image(tables["image"].parent / "0.png", layout["input"]["shape"][-1]).pixels
    given = (pixels.transpose(2, 0, 1)[None] / white).astype(np.float32)
    expected = model.predict(tables["image"]).prediction[0]
    assert session.run(None, {"input": given})[0].item() == pytest.approx(expected, rel=1e-3)
