import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import FILES, feature_frame
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from ucvme import UCVMERegressor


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
