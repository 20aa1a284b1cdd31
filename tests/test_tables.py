"""Tables as people save them, and the splits drawn from them."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import feature_frame, flags, record, same_weights

from ucvme import UserError, fit, load
from ucvme.datasets.samples import read_split
from ucvme.datasets.tables import MAX_COLUMNS, read_table

CLEAN = "id,size,y,split\n007,1.5,2.25,train\n008,-3,,val\n"
SAVED_AS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "title": "Study 4, May\n\n" + CLEAN,
    "padded title": "Study 4,,,\n" + CLEAN,
    "case and padding": "ID, Size ,Y,Split\n007, 1.5,2.25 ,TRAIN\n008,-3,NA, Validation\n",
    "saved index": ",id,size,y,split\n0,007,1.5,2.25,train\n1,008,-3,NaN,val\n",
    "quoted commas": 'id,size,y,split\n007,"1,5","2,25",train\n008,-3,,val\n',
}


def assert_clean(table):
    assert list(table.text("id")) == ["007", "008"]
    assert table.numbers("size").tolist() == [1.5, -3]
    np.testing.assert_equal(table.numbers("y"), [2.25, np.nan])
    assert list(read_split(table)) == ["train", "val"]


@pytest.mark.parametrize("name", SAVED_AS)
def test_text_as_people_save_it(name, tmp_path):
    (tmp_path / "t.csv").write_bytes(SAVED_AS[name].encode())
    assert_clean(read_table(tmp_path / "t.csv"))


def test_excel_and_parquet(tmp_path):
    frame = pd.DataFrame(
        {"id": ["007", "008"], "size": [1.5, -3], "y": [2.25, None], "split": ["train", "val"]}
    )
    frame.to_excel(tmp_path / "t.xlsx", index=False, startrow=2, startcol=1)
    frame.to_parquet(tmp_path / "t.parquet")
    assert_clean(read_table(tmp_path / "t.xlsx"))
    assert_clean(read_table(tmp_path / "t.parquet"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,y\n1,2\n2,unknown\n", "row 3, column 'y' holds 'unknown'"),
        (b"a,y\n1,2\n\n2,inf\n", "row 4, column 'y' holds 'inf'"),
        (b'a,y\n1,"1,234"\n2,5\n', "decimals or thousands"),
        (b"a,y\n1,2\n2,3,4\n3,4\n", "row 3 has a cell under no heading"),
        (b"a,y,y\n1,2,3\n", "2 columns named 'y'"),
        (b"a,b\n1,2\n", "no column 'y'. Its columns are: a, b"),
        ("a,y\né,2\n".encode("cp1252"), "not UTF-8"),
        (b"a,y\nx,2\nz,3\nTotal,5\n", "row 4 looks like a total"),
        (b"", "no rows"),
        (b"a,y\n1,1\n2,2\n3,\n", "At least 4"),
        (b"a,y\n1,7\n2,7\n3,7\n4,7\n5,7\n", "At least 2 different"),
        (b"a,y,split\n1,1,train\n2,2,holdout\n", "row 3, column 'split'"),
    ],
)
def test_bad_tables_are_refused_by_name(content, message, tmp_path, refusal):
    (tmp_path / "t.csv").write_bytes(content)
    assert message in refusal("fit", tmp_path / "t.csv", "--target", "y", "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_table_over_the_row_limit_is_refused(tables, monkeypatch):
    monkeypatch.setattr("ucvme.datasets.tables.MAX_ROWS", 10)
    with pytest.raises(UserError, match="limit of 10 rows"):
        read_table(tables["table"])


@pytest.mark.parametrize(("offset", "unit"), [(2000, 3000), (0, 1e-6)])
def test_results_are_in_the_users_units(offset, unit):
    frame = feature_frame(80)
    moved = frame.assign(y=offset + unit * frame.y)
    plain, scaled = (fit(f, target="y", steps=20, folds=0).evaluate(f) for f in (frame, moved))
    for name in ("mae", "rmse", "interval_width"):
        assert scaled[name] == pytest.approx(unit * plain[name], rel=1e-3)
    assert scaled["nll"] == pytest.approx(plain["nll"] + np.log(unit), abs=1e-2)


def test_text_gaps_identifiers_and_formulas(tmp_path, ucvme, refusal):
    frame = feature_frame(120).assign(
        site=["north", "south"] * 60, id=[f"{i:03}" for i in range(120)]
    )
    frame["y"] += 20 * (frame.site == "north")
    frame.loc[::9, "a"] = np.nan
    frame.to_csv(tmp_path / "t.csv", index=False)
    ucvme("fit", tmp_path / "t.csv", "--out", tmp_path / "run", *flags("table", steps=100))
    (tmp_path / "new.csv").write_text(
        "id,site,b,a,std\n007,North,0,0,-1.5\n=1+1,south,0,0,@x\n9,east,0,,\n"
    )
    ucvme("predict", tmp_path / "run", tmp_path / "new.csv", "--out", tmp_path / "p.csv")
    result = pd.read_csv(tmp_path / "p.csv", dtype={"id": str}, keep_default_na=False)
    assert list(result.id) == ["007", "'=1+1", "9"] and list(result.input_std) == [
        "-1.5",
        "'@x",
        "",
    ]
    assert list(result.prediction[:2]) == pytest.approx([30, 10], abs=2)
    assert 5 < result.prediction[2] < 35

    (tmp_path / "new.csv").write_text("site,a\nnorth,0\n")
    assert "no column 'b'" in refusal(
        "predict", tmp_path / "run", tmp_path / "new.csv", "--out", tmp_path / "p.csv"
    )
    assert len(pd.read_csv(tmp_path / "p.csv")) == 3


def test_groups_and_duplicates_stay_on_one_side(tmp_path):
    frame = feature_frame(120).assign(patient=np.arange(120) // 3)
    frame.loc[::3, "y"] = np.nan
    model = fit(frame, target="y", group="patient", steps=2, folds=0, out=tmp_path / "groups")
    held = pd.read_csv(tmp_path / "groups/validation.csv").eval("patient = (row - 1) // 3")
    assert (held.groupby("patient").size() == 2).all()
    assert model.record.rows["unlabeled"] == 40 - held.patient.nunique()
    assert [feature["name"] for feature in model.record.inputs.features] == ["a", "b"]

    fit(pd.concat([feature_frame(50)] * 2), target="y", steps=2, folds=0, out=tmp_path / "twins")
    assert (
        pd.read_csv(tmp_path / "twins/validation.csv").eval("(row - 1) % 50").value_counts() == 2
    ).all()

    with pytest.raises(UserError, match="more than one split"):
        fit(frame.assign(split=["train"] * 100 + ["val"] * 20), target="y", group="patient")


def test_held_out_rows_never_train(tmp_path, ucvme):
    frame = feature_frame(100).assign(split=["train"] * 60 + ["val"] * 20 + ["test"] * 20)
    frame.loc[[*range(40, 60), 79, 99], "y"] = np.nan
    changed = frame.copy()
    changed.loc[79:, ["a", "y"]] += 100
    changed.loc[60:78, "y"] *= -1
    for name, table in (("first", frame), ("second", changed)):
        table.to_csv(tmp_path / f"{name}.csv", index=False)
        ucvme(
            "fit",
            tmp_path / f"{name}.csv",
            "--out",
            tmp_path / name,
            *flags("table", validations=1),
        )
    assert same_weights(tmp_path / "first", tmp_path / "second")
    run = record(tmp_path / "first")
    assert run["rows"] == {
        "labeled": 40,
        "unlabeled": 20,
        "selection": 9,
        "calibration": 10,
        "test": 20,
    }

    def evaluate(*more):
        return json.loads(ucvme("evaluate", tmp_path / "first", tmp_path / "first.csv", *more).out)

    scores = evaluate("--split", "val")
    for name, value in run["result"]["val"].items():
        assert scores[name] == pytest.approx(value)
    test = load(tmp_path / "first").predict(frame[80:99])
    errors = test.prediction - test.y
    expected = {
        "n": 19,
        "mae": errors.abs().mean(),
        "rmse": (errors**2).mean() ** 0.5,
        "r2": 1 - (errors**2).mean() / test.y.var(ddof=0),
        "nll": (
            np.log(2 * np.pi * test["std"] ** 2) / 2 + errors**2 / (2 * test["std"] ** 2)
        ).mean(),
        "coverage": test.y.between(test.lower, test.upper).mean(),
        "interval_width": (test.upper - test.lower).mean(),
    }
    scores = evaluate()
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_unicode_text_from_excel(tmp_path):
    (tmp_path / "t.txt").write_text(CLEAN.replace(",", "\t"), encoding="utf-16")
    assert_clean(read_table(tmp_path / "t.txt"))


def test_a_closing_average_is_refused_but_a_grade_is_not(tmp_path):
    (table := tmp_path / "t.csv").write_text("a,y\nx,2\nz,3\nAverage,2.5\n")
    with pytest.raises(UserError, match="row 4 looks like a total or an average"):
        read_table(table)
    table.write_text("a,y\ngood,2\npoor,3\naverage,7\n")
    assert len(read_table(table)) == 3


def test_a_table_over_the_column_limit_is_refused(tmp_path):
    (tmp_path / "t.csv").write_text(("1," * MAX_COLUMNS + "1\n") * 2)
    with pytest.raises(UserError, match="limit of 20,000 columns"):
        read_table(tmp_path / "t.csv")


@pytest.fixture(scope="module")
def run(tables, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    fit(tables["table"], target="y", method="ucvme", steps=2, folds=0, out=folder)
    return folder


@pytest.mark.parametrize(
    ("suffix", "read"),
    [(".xlsx", pd.read_excel), (".parquet", pd.read_parquet), (".tsv", pd.read_table)],
)
def test_the_suffix_names_the_format(suffix, read, run, tmp_path, ucvme):
    new = feature_frame(3).set_axis(pd.Index(["007", "S2", "=1+1"], name="sample"))
    new.to_parquet(tmp_path / "new.parquet")
    ucvme("predict", run, tmp_path / "new.parquet", "--out", tmp_path / f"p{suffix}")
    result = read(tmp_path / f"p{suffix}")
    assert list(result["sample"].str.lstrip("'")) == list(new.index)
    assert list(result.prediction) == pytest.approx(list(load(run).predict(new).prediction))


def test_a_row_of_empty_cells_comes_back(run, tmp_path):
    (tmp_path / "new.csv").write_text("a,b\n1,2\n\n,\n3,4\n\n")
    assert list(load(run).predict(tmp_path / "new.csv").a) == ["1", "", "3"]


def test_outputs_that_are_refused(run, tables, tmp_path, refusal):
    (out := tmp_path / "next.csv").write_text("typed labels")
    assert "exists" in refusal("suggest", run, tables["table"], "--out", out)
    assert out.read_text() == "typed labels"
    assert ".xls files" in refusal("predict", run, tables["table"], "--out", tmp_path / "p.xls")


@pytest.mark.parametrize(
    "call",
    [
        lambda run, table: fit(np.zeros((9, 2)), target="y"),
        lambda run, table: fit(table, target=1.5),
        lambda run, table: fit(table, target="y", group=["a"]),
        lambda run, table: fit(table, target="y", out=3),
        lambda run, table: load(None),
        lambda run, table: load(run).predict([1, 2]),
        lambda run, table: load(run).predict(table, coverage="high"),
        lambda run, table: load(run).evaluate(table, split=1),
    ],
)
def test_a_wrong_type_is_a_user_error(call, run, tables):
    with pytest.raises(UserError, match="must be"):
        call(run, tables["table"])


def test_equal_rows_with_other_labels(tmp_path):
    settings = {"target": "y", "method": "supervised", "steps": 1, "folds": 0}
    twice = pd.concat([feature_frame(50)] * 2).assign(y=np.arange(100) % 17)
    fit(twice, out=tmp_path, **settings)
    held = pd.read_csv(tmp_path / "validation.csv").row
    assert ((held - 1) % 50).value_counts().eq(2).all()
    design = pd.DataFrame({"a": np.arange(120) % 3, "b": np.arange(120) % 4, "y": np.arange(120)})
    assert fit(design, **settings).record.calibration[0].units == 12
