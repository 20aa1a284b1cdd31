"""The paper's tables and figures, from made-up records whose answers are known."""

import json
import shutil

import numpy as np
import pytest

from experiments.cells import HERE
from experiments.paper import cost, figures, tables
from experiments.paper.pages import save_table
from experiments.paper.records import Results
from experiments.recipes import recipe, resolved

WHOLE = "cpu (resnet18, 64 px, 1,860 steps)"


def add_record(folder, method, mae, **changes):
    """Every run errs alike on each row, but for a constant, so paired intervals have no width."""
    errors = mae + np.tile([-1.0, 1.0], 100)
    scores = {"mae": mae, "r2": 0.5, "nll": 3.0, "coverage": 0.9}
    record = {"task": "age", "scale": "cpu", "method": method, "variant": "", "labels": 1000}
    record |= {"seed": 0, "synthetic": False, "val": scores, "test": scores}
    record |= {"hardware": "A card", "precision": "bf16", "test_errors": " ".join(map(str, errors))}
    config = {"encoder": "resnet18.tv_in1k", "size": 64, "steps": 1860, "unlabeled_weight": 10}
    record |= changes | {"config": config | changes.get("config", {})}
    (folder / f"results/{len(list(folder.glob('results/*')))}.json").write_text(json.dumps(record))


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(HERE / "published", tmp_path / "published")
    (tmp_path / "results").mkdir()
    return tmp_path


def test_ours_stand_beside_the_published_with_gap_seeds_and_hardware(folder):
    for seed, mae in enumerate([6.0, 6.2, 6.4]):
        add_record(folder, "ucvme", mae, seed=seed)
    add_record(folder, "supervised", 5.5)
    add_record(folder, "coreg", 7, scale="short", config={"steps": 200, "depth": 3})
    table = tables.comparison(Results.read(folder, "age")).set_index(["Scale", "Labels", "Method"])
    shown = table[["Published MAE", "Our MAE", "Gap", "Seeds", "Hardware"]].T.to_dict("list")
    assert shown[WHOLE, "1,000", "ucvme"] == [
        "5.26 ± 0.02",
        "6.20 ± 0.20",
        "+0.94",
        "3",
        "A card, bf16",
    ]
    assert shown[WHOLE, "1,000", "supervised"][:3] == ["5.69 ± 0.09 (rndb)", "5.50", "-0.19"]
    assert shown["paper", "1,000", "ucvme"] == ["5.26 ± 0.02", "not run", "", "0", ""]
    assert shown["short (3 stages of resnet18, 64 px, 200 steps)", "1,000", "coreg"][1] == "7.00"


def test_another_precision_fills_a_cell_and_no_seed_counts_twice(folder):
    add_record(folder, "ucvme", 9, variant="precision=bf16")
    add_record(folder, "ucvme", 6, precision="float32")
    add_record(folder, "baseline", 7, variant="precision=bf16")
    add_record(folder, "baseline", 8, variant="precision=float32", precision="float32")
    add_record(folder, "coreg", 8, variant="precision=bf16,dropout=0")
    table = tables.methods(Results.read(folder, "age"), 1000)
    assert table[["Method", "Test MAE", "Seeds", "Hardware"]].to_numpy().tolist() == [
        ["baseline", "7.00", "1", "A card, bf16"],
        ["ucvme", "6.00", "1", "A card, float32"],
    ]


def test_phantoms_and_camus_never_meet_the_papers_figures(folder):
    add_record(folder, "ucvme", 2, task="lvef", labels=920, synthetic=True)
    add_record(folder, "ucvme", 7, task="camus", labels=920, scale="paper")
    assert set(tables.comparison(Results.read(folder, "lvef"))["Our MAE"]) == {"not run"}
    for apart in (Results.read(folder, "lvef", synthetic=True), Results.read(folder, "camus")):
        assert len(tables.methods(apart, 920)) == 1 and apart.published.empty


def test_with_no_record_everything_is_missing(folder):
    results = Results.read(folder, "age")
    for table in (tables.ablation(results, 1000), tables.weight_sweep(results, 1000)):
        assert set(table["Our MAE"]) == {"not run"}
    assert tables.methods(results, 1000).empty and tables.our_default(results).empty
    assert [text.get_text() for text in figures.pseudo_label_quality(results).axes[0].texts] == [
        "Not run"
    ]


def test_the_sweep_goes_by_the_weight_that_ran(folder):
    add_record(folder, "ucvme", 6.2, config={"unlabeled_weight": 1})
    add_record(folder, "ucvme", 6.6, variant="unlabeled_weight=5", config={"unlabeled_weight": 5})
    add_record(folder, "ucvme", 9, variant="dropout=0")
    table = tables.weight_sweep(Results.read(folder, "age"), 1000).query("Scale == @WHOLE")
    assert table[["Unlabelled weight", "Published MAE", "Our MAE"]].to_numpy().tolist() == [
        ["1", "none", "6.20"],
        ["5", "5.29 ± 0.04", "6.60"],
    ]


def test_the_ablation_pairs_test_images_within_a_scale(folder):
    add_record(folder, "ucvme", 6)
    add_record(folder, "baseline", 6.5)
    add_record(folder, "baseline+consistency", 6.25)
    add_record(folder, "baseline", 5, scale="paper")
    table = tables.ablation(Results.read(folder, "age"), 1000)
    shown = table[table["Seeds"] == "1"][["Less baseline's", "Less ucvme's"]]
    assert len(table) == 18 and shown.to_numpy().tolist() == [
        ["", "not run"],
        ["", "+0.50 (+0.50 to +0.50)"],
        ["-0.25 (-0.25 to -0.25)", "+0.25 (+0.25 to +0.25)"],
        ["-0.50 (-0.50 to -0.50)", ""],
    ]


def test_a_record_of_blocks_pairs_with_one_of_rows(folder):
    add_record(folder, "ucvme", 6)
    add_record(folder, "coreg", 7, test_errors=None, test_block_mae=[6, 8] * 50)
    table = tables.methods(Results.read(folder, "age"), 1000)
    assert list(table["Less ucvme's"]) == ["+1.00 (+1.00 to +1.00)", ""]


def test_our_default_stands_apart_and_beside_its_control(folder):
    add_record(folder, "ensemble", 4.5, scale="best")
    add_record(folder, "ensemble", 4.75, scale="best", variant="unlabeled_weight=0")
    results = Results.read(folder, "age")
    table = tables.our_default(results)
    assert list(table["Gap"]) == ["-0.76", "-0.51"]
    assert list(table["Less the default's"]) == ["", "+0.25 (+0.25 to +0.25)"]
    assert tables.methods(results, 1000).empty


def test_the_bootstrap_agrees_with_the_normal_interval_and_counts_seeds():
    rng = np.random.default_rng(0)
    shared, differences = rng.normal(5, 4, (1, 100)), rng.normal(0.3, 1, (1, 100))
    expected = differences.mean() + np.array([-1.96, 1.96]) * differences.std() / 10
    interval = tables.paired_interval(shared + differences, shared)
    np.testing.assert_allclose(interval, expected, atol=0.015)
    two_seeds = shared + np.array([[-1], [1]])
    np.testing.assert_allclose(tables.paired_interval(two_seeds, shared), [-1, 1])


def test_a_figure_draws_the_means_and_says_what_was_not_run(folder):
    for labels, mae in ((500, 7), (1000, 6), (1000, 6.4)):
        add_record(folder, "ucvme", mae, labels=labels)
    shares = {500: "5%", 1000: "10%", 2000: "20%"}
    published, paper, cpu = figures.error_by_labels(Results.read(folder, "age"), shares, "").axes
    assert len(published.lines) == 8 and [text.get_text() for text in paper.texts] == ["Not run"]
    np.testing.assert_allclose(cpu.lines[0].get_ydata(), [7.0, 6.2])


def test_figure_5_takes_the_largest_scale_that_has_both_methods(folder):
    moments = [{"step": step, "variance": [1, 2], "mse": [3, 4]} for step in (310, 1240)]
    add_record(folder, "baseline", 6, scale="paper", pseudo_labels=moments)
    for method in ("baseline", "baseline+consistency"):
        add_record(folder, method, 6, pseudo_labels=moments)
    early, _ = figures.pseudo_label_quality(Results.read(folder, "age")).axes
    assert len(early.lines) == 2 and "cpu scale" in early.get_title("left")


def test_latex_is_escaped(folder):
    save_table(tables.comparison(Results.read(folder, "age")), folder / "t", "Title", "Note")
    latex = (folder / "t.tex").read_text()
    assert r"mean\_teacher" in latex and r"5.26 $\pm$ 0.02" in latex and latex.isascii()


def test_the_count_of_multiply_adds_is_the_papers():
    counted = cost.count(resolved("age", recipe("age", "paper", "ucvme")))
    assert counted["Our step, in whole passes"] == pytest.approx(49, rel=0.02)
