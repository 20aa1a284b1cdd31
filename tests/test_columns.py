"""What each column is taken for, and that later commands read it the same way."""

import logging

import numpy as np
import pandas as pd
import pytest
from helpers import QUICK, feature_frame, flags, record, write_images

from ucvme import UserError, fit, load
from ucvme.config import Columns
from ucvme.datasets.features import FeatureSource
from ucvme.datasets.outliers import missing_codes, wild
from ucvme.datasets.readings import read_feature
from ucvme.datasets.samples import read_samples
from ucvme.datasets.tables import read_table

ROWS = np.arange(100)
SHUFFLED = np.random.default_rng(1).permutation(100)


def quick_fit(table, steps=3, **settings):
    settings = QUICK["table"] | {"method": "supervised"} | settings
    return fit(table, target="y", steps=steps, **settings)


def samples_of(table, root=None, **roles):
    return read_samples(read_table(table), Columns(target=["y"], **roles), root)


def reading_of(*cells):
    return read_feature(read_table(pd.DataFrame({"c": cells})), "c")


@pytest.mark.parametrize(
    ("name", "values", "is_feature"),
    [
        ("id", ROWS + 1, False),
        ("anything", SHUFFLED, False),
        ("anything", np.sort(np.random.default_rng(0).choice(150, 100, replace=False)), False),
        ("AccessionNumber", SHUFFLED**3 + 10**5, False),
        ("name", [f"item {n:x}" for n in SHUFFLED], False),
        ("id", [f"{n}b" if n == 7 else str(n) for n in SHUFFLED], False),
        ("anything", 10**18 + SHUFFLED, False),
        ("year", ROWS + 1900, True),
        ("population", np.sort(np.random.default_rng(0).integers(0, 10**6, 100)), True),
        ("humid", ROWS % 30, True),
    ],
)
def test_identifiers_are_no_features(name, values, is_feature):
    frame = feature_frame(100).sort_values("y").assign(**{name: values})
    assert samples_of(frame).features == ["a", "b"] + [name] * is_feature


def test_fit_lists_the_columns_and_flags_override(tmp_path, ucvme):
    feature_frame(100).assign(id=ROWS, ward=ROWS % 3).to_csv(table := tmp_path / "t.csv")
    settings = flags("table", method="supervised")
    printed = ucvme("fit", table, "--out", tmp_path / "plain", *settings).err
    lines = [" ".join(line.split()) for line in printed.splitlines()]
    assert {"number a, b, ward", "target y", "unused: identifier id"} <= set(lines)
    chosen = ["--features", "ID", "a", "--categorical", "ward"]
    ucvme("fit", table, "--out", tmp_path / "chosen", *settings, *chosen)
    features = record(tmp_path / "chosen")["inputs"]["features"]
    assert [feature["name"] for feature in features] == ["a", "id", "ward"]
    assert features[2]["categories"] == ["0", "1", "2"]
    with pytest.raises(UserError, match="as a feature and as --target"):
        samples_of(table, features=["a", "y"])


@pytest.mark.parametrize(
    ("name", "values"),
    [("patient_id", ROWS // 5), ("SubjectID", ROWS // 20), ("who", [f"P{n // 4}" for n in ROWS])],
)
def test_a_repeated_identifier_is_the_group(name, values):
    frame = feature_frame(100).assign(**{name: values})
    samples = samples_of(frame)
    assert samples.features == ["a", "b"]
    np.testing.assert_array_equal(samples.groups, pd.factorize(frame[name])[0])
    with pytest.raises(UserError, match=f"{name}, device_id"):
        samples_of(frame.assign(device_id=ROWS % 12))
    assert samples_of(frame.assign(device_id=ROWS % 12), group=name).features == ["a", "b"]
    with pytest.raises(UserError, match="more than one split"):
        samples_of(frame.assign(split=["train", "test"] * 50))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["$1,200.50", "-$3.00", "($4.25)", ""], [1200.5, -3, -4.25, np.nan]),
        (["45%", "7.5 %"], [45, 7.5]),
        (["12.5 kg", "3KG"], [12.5, 3]),
        (["1 200", "12\u202f000", "(300)"], [1200, 12000, -300]),
        (["\uff11\uff12 m²", "3 m²"], [12, 3]),
        (["05", "17", "23"], [5, 17, 23]),
        (["1,200", "950"], [1200, 950]),
        (["1.200", "1.200,5 €"], [1200, 1200.5]),
    ],
)
def test_formatted_numbers(cells, expected):
    np.testing.assert_array_equal(reading_of(*cells).cells, expected)


def test_units_must_agree_within_a_column_and_with_training(tmp_path):
    frame = feature_frame(60)
    written = frame.assign(a=frame.a.map("{} kg".format), y=frame.y.map("${}".format))
    quick_fit(written, out=tmp_path)
    model = load(tmp_path)
    assert model.evaluate(written) == quick_fit(frame).evaluate(frame)
    with pytest.raises(UserError, match="'kg' in training"):
        model.predict(frame.assign(a=frame.a.map("{} lb".format)))
    written.loc[4, "a"] = "300 g"
    with pytest.raises(UserError, match=r"row 5, column 'a'.*one unit"):
        quick_fit(written)
    assert reading_of("1", "2", "3a", "3b").kind == "category"


def test_points_in_a_file_with_decimal_commas(tmp_path):
    (tmp_path / "t.csv").write_text("a;shown;unclear\n0,5;1.200;1.200\n1,25;2.400,5;3.500\n")
    table = read_table(tmp_path / "t.csv")
    assert table.numbers("shown").tolist() == [1200, 2400.5]
    with pytest.raises(UserError, match="decimals or thousands"):
        table.numbers("unclear")


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%Y-%m-%dT%H:%M:%SZ", "%Y/%m/%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%y"),
        *("%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d-%b-%y", "%B %d, %Y"),
    ],
)
def test_dates(form):
    dates = pd.to_datetime(["1999-01-02", "2024-03-25"])
    assert reading_of(*dates.strftime(form)).cells.tolist() == [10593, 19807]


def test_a_date_brings_its_cycles_and_keeps_its_order():
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(400) * 3, "D")
    frame = pd.DataFrame({"seen": days, "y": 10.0 * (days.day_of_week >= 5)})
    model = quick_fit(frame.assign(seen=days.strftime("%d/%m/%Y")), steps=100)
    assert model.evaluate(frame)["r2"] > 0.9
    alone = model.predict(pd.DataFrame({"seen": ["04/01/2020"]})).prediction[0]
    assert alone == pytest.approx(model.predict(frame).prediction[1], rel=1e-4)
    assert reading_of("06:00", "6:00 PM").cells.tolist() == [0.25, 0.75]
    assert reading_of("36:00", "6:00").cells.tolist() == [1.5, 0.25]
    assert reading_of("1 days 12:00:00", "0 days 06:00:00").cells.tolist() == [1.5, 0.25]
    with pytest.raises(UserError, match="could be swapped"):
        reading_of("01/02/2024", "03/04/2024")
    with pytest.raises(UserError, match="row 3, column 'c' holds 'soon'"):
        reading_of("2024-01-02", "2024-01-03", "soon")


@pytest.mark.parametrize("name", ["set", "Fold", "phase"])
def test_a_split_under_another_name(name):
    frame = feature_frame(100).assign(**{name: ["Train"] * 70 + ["test"] * 30})
    samples = samples_of(frame)
    assert samples.features == ["a", "b"] and samples.labeled.sum() == 70
    assert quick_fit(frame).evaluate(frame)["n"] == 30
    assert (
        name in samples_of(frame.assign(**{name: ["train", "bus"] * 50}), categorical=name).features
    )


def test_travel_by_train_is_no_split():
    assert "mode" in samples_of(feature_frame(100).assign(mode=["train", "bus"] * 50)).features


@pytest.mark.parametrize(
    ("fitted", "given"),
    [
        ([True, False], ["true", "FALSE"]),
        (["True", "False"], [1, 0]),
        (["02134", "07030"], [2134, 7030]),
        (pd.Categorical([10, 20]), [10.0, 20.0]),
    ],
)
def test_a_category_written_another_way(fitted, given):
    frame = feature_frame(60).assign(c=pd.Series(fitted).take(ROWS[:60] % 2).array)
    model = quick_fit(frame)
    expected = model.predict(frame).prediction
    assert model.predict(frame.assign(c=given * 30)).prediction.equals(expected)


def test_unfamiliar_cells():
    frame = feature_frame(60).assign(site=["north", "south"] * 30)
    spec = quick_fit(frame.assign(b=frame.b.mask(frame.index < 5))).record.inputs
    new = {"a": [0, None, 1000, 0], "b": [None, 0, 0, 0], "site": ["North", "east", "south", ""]}
    source = FeatureSource(read_table(pd.DataFrame(new)), [])
    source.use(spec)
    marked = {name: np.flatnonzero(rows).tolist() for name, rows in source.unfamiliar().items()}
    assert marked == {"a": [1, 2], "b": [], "site": [1, 3]}


@pytest.mark.parametrize("suffix", [".jpg", ".jfif", ""])
@pytest.mark.parametrize("listed", ["{}{}", "{}"])
def test_a_column_that_names_files_is_the_input(suffix, listed, tmp_path):
    (tmp_path / "train").mkdir()
    names = write_images(tmp_path, 12)["path"]
    files = [(tmp_path / n).rename(tmp_path / "train" / (n[:-4] + suffix)) for n in names]
    frame = feature_frame(12).assign(Id=[listed.format(n, suffix) for n in range(12)])
    for root in (tmp_path, tmp_path / "train"):
        samples = samples_of(frame, root)
        assert samples.paths == files and samples.features == []


def test_columns_beside_paths(tables, caplog):
    frame = pd.read_csv(tables["image"]).assign(dose=ROWS[:60] % 2)
    with caplog.at_level(logging.INFO, "ucvme"):
        assert samples_of(frame, tables["image"].parent).features == []
    assert "unused dose" in " ".join(caplog.text.split())
    assert samples_of(frame, tables["image"].parent, features="dose").features == ["dose"]
    with pytest.raises(UserError, match="path, mask"):
        samples_of(frame.assign(mask=frame.path), tables["image"].parent)


@pytest.mark.parametrize("typed", [500, 9999, -5000])
def test_wild_labels_do_not_train(typed, caplog):
    frame = feature_frame(200)
    frame.loc[[3, 50], "y"] = typed
    samples = samples_of(frame)
    assert samples.suspect.tolist() == [3, 50] and (samples.suspect_labels == typed).all()
    assert f"row 4 ({typed})" in caplog.text
    blanked = frame.assign(y=frame.y.mask(frame.y == typed))
    assert quick_fit(frame).predict(blanked).equals(quick_fit(blanked).predict(blanked))


def test_heavy_tails_keep_their_large_values():
    rng = np.random.default_rng(0)
    draws = [rng.lognormal(0, 2, (200, 200)), rng.pareto(1.5, (200, 200))]
    draws.append(draws[0] * (rng.random((200, 200)) < 0.2))
    assert np.mean([wild(labels).any() for labels in np.concatenate(draws)]) < 0.01


@pytest.mark.parametrize(
    ("others", "repeated", "is_code"),
    [
        (np.linspace(18, 90, 73), [-1], True),
        (np.linspace(-3, 3, 100), [-1], True),
        (np.linspace(-3, 3, 100), [-999, 9999], True),
        (np.linspace(-3, 3, 100), [-999, -998], True),
        (ROWS % 5 + 1, [99], True),
        (np.linspace(500, 600, 100), [0], False),
        (ROWS % 2, [-1], False),
        (np.arange(400) % 20, [-1], False),
        (np.linspace(-0.99, 1, 100), [-1], False),
        ([9, 49, 199], [999], False),
    ],
)
def test_which_values_are_missing_codes(others, repeated, is_code):
    assert missing_codes(np.r_[others, np.repeat(repeated, 30)].astype(float)) == repeated * is_code


def test_missing_codes_are_read_as_gaps_ever_after(tmp_path, caplog):
    gappy = feature_frame(100)
    gappy.loc[60:, "y"] = gappy.loc[::10, "a"] = np.nan
    coded = gappy.fillna({"y": -1, "a": -999})
    quick_fit(coded, out=tmp_path)
    assert "'y' is -1 in 40 rows" in caplog.text
    expected = quick_fit(gappy).evaluate(gappy[55:61])
    assert load(tmp_path).evaluate(coded[55:61]) == pytest.approx(expected)
    assert load(tmp_path).evaluate(coded[50:55]) == pytest.approx(
        load(tmp_path).evaluate(gappy[50:55])
    )


@pytest.mark.parametrize("seed", range(3))
def test_predictions_survive_a_rewriting_of_the_table(seed, tmp_path):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(200, 2 + seed)).round(2)).add_prefix("x")
    frame["cost"], frame["site"] = rng.uniform(500, 5000, 200).round(), rng.choice([*"pqr"], 200)
    frame["y"] = (frame.x0 + frame.cost / 1000 + 2 * (frame.site == "p")).round(2)
    train, new = frame[:150], frame[150:]

    def predictions(table):
        table.to_csv(tmp_path / "t.csv", index=False)
        return fit(tmp_path / "t.csv", target="y").predict(new).prediction

    respelled = train.assign(cost=train.cost.map("${:,.2f}".format), site=train.site.str.upper())
    respelled = respelled.rename(columns=str.upper).assign(ref=train.y.rank(method="first"))
    expected = predictions(train)
    assert predictions(respelled).equals(expected)
    reordered = respelled.sort_values("Y").sample(frac=1, axis=1, random_state=seed)
    assert (predictions(reordered) - expected).abs().mean() < 0.1 * frame.y.std()
