"""Which rows to label next."""

import io
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import QUICK, feature_frame, usable

from ucvme import fit
from ucvme.inference.suggest import largest_cluster_maximum_distance, suggest


@pytest.mark.parametrize("seed", range(3))
def test_the_choices_are_those_of_the_papers_rule(seed):
    points = np.random.default_rng(seed).normal(size=(80, 3))
    centers = list(range(5))
    for _ in range(20):
        distances = np.square(points[:, None] - points[centers]).sum(-1)
        cluster, distance = distances.argmin(1), distances.min(1)
        largest = max(range(len(centers)), key=lambda c: distance[cluster == c].sum())
        centers.append(np.where(cluster == largest, distance, 0).argmax())
    order = largest_cluster_maximum_distance(torch.tensor(points[5:]), torch.tensor(points[:5]))
    assert [5 + position for position in islice(order, 20)] == centers[5:]


def test_equal_points_are_each_chosen_once():
    order = largest_cluster_maximum_distance(torch.ones(6, 2), torch.ones(0, 2))
    assert sorted(order) == list(range(6))


def test_whole_groups_are_suggested_where_labels_are_lacking(tmp_path, ucvme):
    frame = feature_frame(300).sort_values("a").assign(patient=np.arange(300) // 3)
    is_gap = frame.patient >= 70
    frame["y"] = frame.y.where(~is_gap & (frame.patient % 2 == 0))
    frame["split"] = np.where(frame.patient >= 97, "test", "train")
    frame.to_csv(table := tmp_path / "t.csv", index=False)
    fit(table, target="y", group="patient", out=tmp_path / "run")
    chosen = pd.read_csv(io.StringIO(ucvme("suggest", tmp_path / "run", table, "--count", 14).out))
    assert list(chosen.patient.value_counts()) == [3] * 5
    assert chosen.y.isna().all() and (chosen.split == "train").all()
    assert (chosen.patient >= 70).mean() >= 0.6


@pytest.mark.parametrize(
    ("kind", "method"), [("image", "ucvme"), ("video", "supervised"), ("table", "ssdpkl")]
)
def test_any_network_suggests(kind, method, tables):
    settings = usable(QUICK[kind] | {"method": method}, kind)
    model = fit(tables[kind], target="y", steps=2, **settings)
    chosen = suggest(model, tables[kind], count=50)
    assert len(chosen.drop_duplicates()) == len(chosen) == 20 and (chosen.y == "").all()
    pool = pd.read_csv(tables[kind]).drop(columns="y")
    assert len(suggest(model, pool, tables[kind].parent, count=3)) == 3


def test_columns_beside_files_count(tables):
    frame = pd.read_csv(tables["image"]).assign(dose=np.arange(60) % 2 * 1.0)
    frame.loc[50:54, "dose"] = 9
    settings = {"effort": "quick", "encoder": "small_cnn", "size": 16, "features": ["dose"]}
    model = fit(frame, target="y", root=tables["image"].parent, **settings)
    assert suggest(model, frame, tables["image"].parent, count=1).dose.item() == 9
