"""Calibration, and the columns of label variance and propensity."""

import numpy as np
import pandas as pd
import pytest
from helpers import feature_frame, flags

from experiments.study.noise import label_variance, propensity, uneven_noise
from ucvme.inference.calibration import Calibration


def test_the_half_width_is_the_conformal_order_statistic():
    calibration = Calibration.learn(-2 * np.arange(1.0, 20), np.full(19, 2), np.arange(19))
    widths = [calibration.gain * calibration.half_width(c) for c in (0.5, 0.9, 0.91, 0.95, 0.96)]
    assert widths == pytest.approx([10, 18, 19, 19, np.inf])


def test_a_large_group_counts_once():
    residuals, units = np.r_[np.full(500, 0.1), 2:10], np.r_[np.zeros(500), 1:9]
    calibration = Calibration.learn(residuals, np.ones(508), units)
    assert calibration.units == 9
    assert calibration.gain * calibration.half_width(0.8) == pytest.approx(8)


@pytest.mark.parametrize("rows", [9, 30, 200])
def test_coverage_holds_for_heavy_tails(rows):
    rng, covered = np.random.default_rng(rows), []
    for _ in range(400):
        calibration = Calibration.learn(rng.standard_cauchy(rows), np.ones(rows), np.arange(rows))
        covered.append(
            np.mean(abs(rng.standard_cauchy(200)) <= calibration.gain * calibration.half_width(0.9))
        )
    assert 0.89 <= np.mean(covered) <= 0.91 + 1 / (rows + 1)


def test_too_few_rows_for_the_coverage(tmp_path, ucvme, refusal):
    feature_frame(8).to_csv(table := tmp_path / "t.csv", index=False)
    ucvme("fit", table, "--out", tmp_path / "run", *flags("table"))
    command = ["predict", tmp_path / "run", table, "--out", tmp_path / "p.csv"]
    assert "needs 99 calibration rows or groups, and this run has 4" in refusal(
        *command, "--coverage", 0.99
    )
    assert "between 0 and 1" in refusal(*command, "--coverage", 90)
    assert "needs 9" in ucvme(*command).err
    assert pd.read_csv(tmp_path / "p.csv").count()[["prediction", "lower"]].tolist() == [8, 0]


def test_intervals_follow_uneven_noise():
    result = uneven_noise(seed=0)
    assert 0.86 < result["coverage"] < 0.94
    assert result["width"] < 0.88 * result["constant width"]


def test_known_label_variance_lowers_the_error():
    result = label_variance(seed=0)
    assert result["MAE with"] < 0.8 * result["MAE without"]


def test_known_propensity_lowers_the_bias():
    result = propensity(seed=0)
    assert abs(result["bias with"]) < 0.5 * abs(result["bias without"])
