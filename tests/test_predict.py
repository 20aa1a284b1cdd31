"""What `predict` takes, and the rows that it marks as unfamiliar."""

import cv2
import numpy as np
import pandas as pd
import pytest
from helpers import QUICK, feature_frame

from experiments.datasets.phantom import write_video
from ucvme import UserError, fit, load
from ucvme.datasets.features import FeatureSource
from ucvme.datasets.tables import read_table


def people(count, seed):
    rng = np.random.default_rng(seed)
    height = rng.normal(1.7, 0.1, count)
    columns = {
        "height": height,
        "weight": 25 * height**2 + rng.normal(0, 8, count),
        "dose": rng.normal(size=count),
        "site": rng.choice(["a", "b", "c"], count),
        "marker": np.where(rng.random(count) < 0.2, np.nan, rng.lognormal(size=count)),
    }
    return pd.DataFrame(columns).assign(y=10 * height + rng.normal(size=count))


@pytest.fixture(scope="module")
def table_model():
    return fit(people(150, 0), target="y", effort="quick")


@pytest.fixture(scope="module")
def image_model(tables, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    fit(tables["image"], target="y", steps=2, out=folder, **QUICK["image"])
    return load(folder)


def test_few_held_out_rows_are_unfamiliar(table_model):
    predicted = table_model.predict(people(2000, 1))
    assert list(predicted)[-3:] == ["lower", "upper", "unfamiliar"]
    assert predicted.unfamiliar.mean() < 0.02
    assert predicted.lower.isna().equals(predicted.unfamiliar)


@pytest.mark.parametrize("seed", range(8))
def test_zeros_are_familiar_in_a_column_that_had_them(seed):
    rng = np.random.default_rng(seed)
    cells = pd.DataFrame({"slag": rng.uniform(20, 300, 40).round(1) * (rng.random(40) < 0.5)})
    source = FeatureSource(read_table(cells), ["slag"])
    source.use(source.learn_spec(np.arange(40)))
    assert not source.unfamiliar()["slag"].any()


def test_many_long_tailed_columns_raise_few_alarms():
    frame = pd.DataFrame(np.random.default_rng(0).lognormal(size=(1100, 40))).add_prefix("x")
    model = fit(frame[:100].assign(y=frame.x0**0.5), target="y", effort="quick")
    assert model.predict(frame[100:]).unfamiliar.mean() < 0.03


@pytest.mark.parametrize(
    ("column", "change"),
    [
        ("height", lambda x: 100 * x),
        ("weight", lambda x: 2.2 * x),
        ("weight", lambda x: x / 1000),
        ("weight", lambda x: np.nan),
        ("dose", lambda x: x / 1000),
        ("marker", lambda x: np.nan),
        ("site", lambda x: x + "2"),
    ],
)
def test_a_column_gone_wrong_is_named_and_gets_no_interval(column, change, table_model, caplog):
    new = people(200, 1)
    predicted = table_model.predict(new.assign(**{column: change(new[column])}))
    assert predicted.unfamiliar.mean() >= 0.95 and predicted.prediction.notna().all()
    assert predicted.lower[predicted.unfamiliar].isna().all()
    assert f"{column!r} (" in caplog.text


def test_blank_frames_and_other_pictures_are_unfamiliar(image_model, tables):
    assert not image_model.predict(tables["image"]).unfamiliar.any()
    stripes = np.tile(np.array([60, 60, 180, 180], np.uint8), (20, 6))
    red = np.full((20, 24, 3), [200, 40, 40], np.uint8)
    assert image_model.predict([0 * stripes, stripes, red]).unfamiliar.all()


def test_another_kind_of_video_is_unfamiliar(tables, tmp_path):
    model = fit(tables["video"], target="y", steps=2, **QUICK["video"])
    assert not model.predict(tables["video"]).unfamiliar.any()
    noise = np.random.default_rng(0).integers(256, size=(12, 16, 16), dtype=np.uint8)
    write_video(tmp_path / "noise.avi", noise, 50)
    assert model.predict([tmp_path / "noise.avi"]).unfamiliar.all()
    with pytest.raises(UserError, match="takes paths"):
        model.predict(noise[None])


def test_paths_and_arrays_predict_as_a_table_does(image_model, tables):
    expected, folder = image_model.predict(tables["image"])[:5], tables["image"].parent
    pd.testing.assert_frame_equal(
        image_model.predict(list(expected.path), root=folder), expected.drop(columns="y"), rtol=1e-4
    )
    pictures = np.stack([cv2.imread(folder / name)[..., ::-1] for name in expected.path])
    for given in (pictures, list(pictures)):
        pd.testing.assert_frame_equal(image_model.predict(given), expected.iloc[:, 2:], rtol=1e-4)
    for bad in (pictures[0], pictures[0, ..., 0], [1, 2], []):
        with pytest.raises(UserError, match=r"single picture|nothing to predict"):
            image_model.predict(bad)


@pytest.mark.parametrize("settings", [{"effort": "quick"}, QUICK["table"] | {"steps": 30}])
def test_bounds_hold_predictions_and_intervals(settings):
    frame = feature_frame(80).eval("y = y.clip(6.001, 13.999)")
    model = fit(frame, target="y", bounds=[6, 14], **settings)
    values = model.predict(feature_frame(300, 1))[["prediction", "lower", "upper"]]
    assert (values.min().min(), values.max().max()) == (6, 14)
