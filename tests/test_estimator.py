import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import FILES, feature_frame
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from ucvme import LabeledKFold, UCVMERegressor


@parametrize_with_checks([UCVMERegressor(steps=20, settings={"folds": 0, "validations": 1})])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_pipeline_grid_search_pickle_and_intervals():
    frame = feature_frame(300)
    X, y = frame[["a", "b"]].to_numpy(), frame.y.where(frame.index % 3 == 0).to_numpy()
    pipeline = make_pipeline(
        StandardScaler(), UCVMERegressor(settings={"folds": 0}, random_state=0)
    )
    search = GridSearchCV(pipeline, {"ucvmeregressor__steps": np.array([1, 80])}, cv=2).fit(X, y)
    assert search.best_params_ == {"ucvmeregressor__steps": 80} and search.best_score_ > 0.9
    scaler, model = pickle.loads(pickle.dumps(search.best_estimator_))
    mean, std = model.predict(scaler.transform(X), return_std=True)
    np.testing.assert_array_equal(mean, search.predict(X))
    lower, upper = model.predict_interval(scaler.transform(X), coverage=0.9).T
    assert std.shape == (300,) and frame.y.between(lower, upper).mean() > 0.7


def test_a_frame_of_image_paths(tables):
    frame = pd.read_csv(tables["image"])
    X = pd.DataFrame({"file": [str(tables["image"].parent / name) for name in frame.path]})
    model = UCVMERegressor(steps=60, settings=FILES, random_state=0).fit(X, frame.y)
    assert model.score(X, frame.y) > 0.7
    assert model.predict(X[:1]) == pytest.approx(model.predict(X)[0], rel=1e-4)


@pytest.mark.filterwarnings("ignore:Fewer than two labels")
@pytest.mark.parametrize(
    "options", [{"cv": 3}, {"cv": LabeledKFold(2), "scoring": "neg_mean_absolute_error"}]
)
def test_a_search_where_the_unlabelled_rows_come_last(options):
    frame = feature_frame(120)
    X, y = frame[["a", "b"]].to_numpy(), frame.y.where(frame.index < 80).to_numpy()
    model = UCVMERegressor("supervised", settings={"folds": 0}, random_state=0)
    search = GridSearchCV(model, {"steps": [1, 30]}, refit=False, **options).fit(X, y)
    assert search.best_params_ == {"steps": 30}


def test_an_array_loses_only_a_running_number():
    frame = feature_frame(60)
    X = np.c_[frame.a, np.arange(60), 5 * np.arange(60)]
    model = UCVMERegressor("supervised", steps=1, settings={"folds": 0}).fit(X, frame.y)
    assert [feature["name"] for feature in model.model_.record.inputs.features] == ["x0", "x2"]
    named = frame[["a"]].assign(patient_id=np.arange(60) // 3)
    assert model.fit(named, frame.y).model_.record.columns.group == "patient_id"
