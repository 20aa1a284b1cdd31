"""The paper's tables and figures, from made-up records whose answers are known."""

import json
import shutil

import numpy as np
import pytest

from experiments.cells import HERE
from experiments.paper.pages import save_table
from experiments.paper.records import Results
from experiments.recipes import recipe, resolved
from ucvme.reporting import cost, paper_figures, paper_tables


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(HERE / "published", tmp_path / "published")
    (tmp_path / "results").mkdir()
    runs = [("age", "ucvme", "", 1000, seed, mae) for seed, mae in enumerate([6.0, 6.2, 6.4])]
    runs += [("age", "rndb", "", 1000, 1, 6.7), ("age", "ucvme", "", 500, 0, 7.0)]
    runs += [("age", "ucvme", "unlabeled_weight=5", 1000, 0, 6.6), ("lvef", "ucvme", "", 920, 0, 2)]
    for number, (task, method, variant, labels, seed, mae) in enumerate(runs):
        scores = {"mae": mae, "r2": 0.5, "nll": 3.0, "coverage": 0.9}
        record = {"task": task, "scale": "cpu", "method": method, "variant": variant}
        record |= {"labels": labels, "seed": seed, "synthetic": task == "lvef", "seconds": 60}
        record |= {"val": scores, "test": scores, "test_block_mae": [mae - 1, mae + 1] * 50}
        record["config"] = {"unlabeled_weight": 5 if variant else 1}
        (tmp_path / f"results/{number}.json").write_text(json.dumps(record))
    return tmp_path


def test_published_and_our_figures_have_their_own_columns(folder):
    table = paper_tables.comparison(Results.read(folder, "age")).set_index(["Labels", "Method"])
    row = table.loc["1,000", "ucvme"]
    assert (row["Published MAE"], row["Our MAE, cpu scale"]) == ("5.26 ± 0.02", "6.20 ± 0.20")
    assert (row["Seeds, cpu scale"], row["Our MAE, paper scale"]) == ("3", "not run")
    assert table.loc["2,000", "coreg"]["Our MAE, cpu scale"] == "not run"


def test_phantoms_never_meet_the_papers_figures(folder):
    table = paper_tables.comparison(Results.read(folder, "lvef"))
    assert set(table["Our MAE, cpu scale"]) == {"not run"}
    phantoms = Results.read(folder, "lvef", synthetic=True)
    assert len(phantoms.ours) == 1 and phantoms.published.empty


def test_the_sweep_goes_by_the_weight_that_ran(folder):
    table = paper_tables.weight_sweep(Results.read(folder, "age"), 1000)
    assert list(table["Unlabelled weight"]) == ["1", "5", "10", "15", "20"]
    assert list(table["Our MAE, cpu scale"][:3]) == ["6.20 ± 0.20", "6.60", "not run"]
    assert list(table["Published MAE"][:3]) == ["none", "5.29 ± 0.04", "5.26 ± 0.02"]


def test_the_gap_pairs_seeds_and_blocks(folder):
    table = paper_tables.beyond_the_paper(Results.read(folder, "age"), 1000)
    assert list(table["Less UCVME's (95% interval)"]) == ["", "+0.50 (+0.50 to +0.50)"]


def test_our_own_recipe_stands_apart_and_beside_its_control(folder):
    for number in (0, 5):  # seed 0, and the same with another weight
        record = json.loads((folder / f"results/{number}.json").read_text())
        record |= {"scale": "best", "test_without_twins": record["test"]}
        (folder / f"results/best-{number}.json").write_text(json.dumps(record))
    results = Results.read(folder, "age")
    table = paper_tables.own_recipes(results)
    assert list(table["Test MAE"]) == ["6.00", "6.60"]
    assert list(table.iloc[:, -1]) == ["", "+0.60 (+0.60 to +0.60)"]
    assert set(paper_tables.beyond_the_paper(results, 1000)["Scale"]) == {"cpu"}


def test_the_bootstrap_agrees_with_the_normal_interval():
    differences = np.random.default_rng(0).normal(0.3, 1, (1, 100))
    expected = differences.mean() + np.array([-1.96, 1.96]) * differences.std() / 10
    np.testing.assert_allclose(paper_tables.paired_interval(differences), expected, atol=0.01)


def test_a_figure_draws_the_means_and_says_what_was_not_run(folder):
    shares = {500: "5%", 1000: "10%", 2000: "20%"}
    published, paper, cpu = paper_figures.error_by_labels(
        Results.read(folder, "age"), shares, ""
    ).axes
    assert len(published.lines) == 8 and [text.get_text() for text in paper.texts] == ["Not run"]
    np.testing.assert_allclose(cpu.lines[0].get_ydata(), [7.0, 6.2])


def test_latex_is_escaped(folder):
    table = paper_tables.comparison(Results.read(folder, "age"))
    save_table(table, folder / "t", "Title", "Note")
    latex = (folder / "t.tex").read_text()
    assert r"mean\_teacher" in latex and r"5.26 $\pm$ 0.02" in latex and latex.isascii()


def test_the_count_of_multiply_adds_is_the_papers():
    counted = cost.count(resolved("age", recipe("age", "paper", "ucvme")))
    assert counted["Our step, in whole passes"] == pytest.approx(49, rel=0.02)
