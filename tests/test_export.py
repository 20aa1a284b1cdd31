import numpy as np
import onnxruntime
import pandas as pd
import pytest
from helpers import QUICK, feature_frame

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
    assert session.get_modelmeta().custom_metadata_map["columns"].split("\n") == ["a", "b", "site"]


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
