"""What MIMIC-IV changes in the rules and the files, on made-up and simulated rows."""

import pickle
import shutil

import numpy as np
import pytest
import tensorflow_datasets as tfds

from tests.builders import made_up
from tests.builders.forms import FORMS
from tests.builders.helpers import (
    edit_table,
    examples,
    read_text_table,
    refused,
    set_cell,
    stored,
)
from tfds_builders import (
    DataWarning,
    download,
    mimic3_phenotyping,
    mimic4_mortality,
)
from tfds_builders.account import Account
from tfds_builders.icu import published, resources
from tfds_builders.icu.benchmarks import BENCHMARKS
from tfds_builders.icu.variables import VARIABLE_OF_ITEM
from tfds_builders.mimic4_phenotyping import prepare, simulate

NINTH = "9_episode1_timeseries.csv"


@pytest.fixture
def database(tmp_path):
    return made_up.Database4(tmp_path / "tables")


@pytest.fixture(scope="module")
def simulated4(tmp_path_factory):
    """Long stays, which are examples of both tasks."""
    return mimic4_mortality.simulate(tmp_path_factory.mktemp("iv"), stays=9, seed=3)


@pytest.fixture
def tables(simulated4, tmp_path):
    return shutil.copytree(simulated4, tmp_path / "physionet.org" / "mimiciv" / "2.2")


def test_units_count_only_in_clean(database):
    stay = database.stay(9)
    database.chart(stay, 0.5, 226707, "70", "Inch")
    database.chart(stay, 0.5, 224639, "200", "lbs")
    database.chart(stay, 1.5, 226531, "100")
    database.chart(stay, 0.5, 223835, "0.5", "torr")
    columns = ["Height", "Weight", "Fraction inspired oxygen"]
    for config, expected in {
        "benchmark": [[70, 200, 0.005], [70, 45.3592, 0.005]],
        "clean": [[178, 90.7184, 0.5], [178, 45.3592, 0.5]],
    }.items():
        series = database.series(9, config=config)
        np.testing.assert_allclose(series[columns][:2], expected, rtol=1e-6)


def test_hidden_values_come_from_valuenum_in_clean(database):
    stay = database.stay(9)
    database.chart(stay, 0.5, 220621, "90", VALUENUM="1")
    database.chart(stay, 1.5, 50931, "___", VALUENUM="1.51E+02")
    database.chart(stay, 2.5, 50931, "___")
    assert database.series(9).Glucose.tolist() == [90] * 4
    clean = database.series(9, config="clean")
    assert clean.Glucose.tolist() == [90, 151, 151, 151]
    assert clean["mask->Glucose"].tolist() == [1, 1, 0, 0]
    database.chart(stay, 3, 50931, "___", VALUENUM="high")
    with refused("chartevents.csv, line 8, column valuenum", "plain number"):
        database.series(9, config="clean")


def labels_of_ninth(database, config):
    return np.flatnonzero(database.build(config)[0][NINTH]["labels"]).tolist()


def test_icd_versions_are_told_apart_in_clean(database):
    codes = [made_up.CODES[2], ("V420", 10), ("R571", 10), ("A8", 10)]
    database.chart(database.stay(9, codes=codes), 1, 220045, "80")
    assert labels_of_ninth(database, "benchmark") == [2, 4]
    assert labels_of_ninth(database, "clean") == [2, 7, 24]


def test_hcups_own_table_serves_as_the_icd10_mapping(database):
    database.chart(database.stay(9, codes=[("A8", 10), ("B1", 10)]), 1, 220045, "80")
    extract = database.write() / resources.ICD10_EXTRACT
    extract.unlink()
    with refused(resources.ICD10_GROUPS, "could not be downloaded", "--resources"):
        prepare(database.folder)
    lines = [f"'A{number}','{number}',\"Made, up\"" for number in range(1, 26)]
    header = "'ICD-10-CM CODE','CCS CATEGORY','ICD-10-CM CODE DESCRIPTION'"
    whole = database.folder / resources.ICD10_GROUPS
    whole.write_text("\n".join([header, *lines, "'B1','2617',\"No label\""]))
    labels = examples(prepare(database.folder, config="clean"))[NINTH]["labels"]
    assert np.flatnonzero(labels).tolist() == [7]
    whole.write_text("\n".join([header, *lines[:-1]]))
    with refused(whole, "no code of the group 'Shock'"):
        prepare(database.folder, config="clean")


def test_cohort_rules(database):
    stays = [
        database.stay(10, age=18),
        database.stay(11, age=17),
        database.stay(12, LAST_CAREUNIT="SICU"),
        database.stay(13, start=-900, OUTTIME="", LOS=""),
        database.stay(13),
    ]
    for stay in stays:
        database.chart(stay, 1, 220045, "80")
    database.chart(stays[0], 2, 220045, "1", ICUSTAY_ID=777)
    got, account = database.build()
    # The split lists know neither 10 nor 13.
    train = {name for name, stay in got.items() if stay["split"] == "train"}
    kept = "1_episode1", "10_episode1", "13_episode2"
    assert train == {f"{name}_timeseries.csv" for name in kept}
    assert list(account["stays"].values()) == [8, 1, 0, 0, 1, 1, 0, 0, 5]
    assert account["events"]["dropped: another ICU stay"] == 1


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sampled(
    "gzipped",
    "other_letter_case",
    "bigquery_timestamps",
    "parquet",
    "european_spreadsheet",
)
def test_raw_tables_in_any_form(simulated4, tables, form):
    for path in list(tables.glob("*/*.csv")):
        FORMS[form](path)
    # Between them, these two read every column.
    for build in (lambda at: prepare(at, config="clean"), mimic4_mortality.prepare):
        assert stored(build(tables.parents[1])) == stored(build(simulated4))


def test_version_1_and_flat_layouts_and_numbered_parts(simulated4, tables):
    expected = stored(prepare(simulated4))
    (tables / "core").mkdir()
    for name in ("patients.csv", "admissions.csv"):
        (tables / "hosp" / name).rename(tables / "core" / name)
    chart = tables / "icu" / "chartevents.csv"
    for part in range(2):
        path = chart.with_name(f"chartevents-{part:012}.csv")
        read_text_table(chart)[part::2].to_csv(path, index=False)
    chart.unlink()
    assert stored(prepare(tables)) == expected
    for path in list(tables.glob("*/*.csv")):
        path.rename(tables / path.name)
    assert stored(prepare(tables)) == expected


def test_each_dataset_finds_its_own_database_under_one_folder(database, tmp_path):
    database.chart(database.stay(9), 1, 220045, "80")
    database.write()
    made_up.Database(tmp_path / "older").write()
    assert len(examples(prepare(tmp_path))) == 4
    assert len(examples(mimic3_phenotyping.prepare(tmp_path))) == 3


def test_errors_use_its_own_names(tables):
    with refused("has no table icustays, chartevents", "holds hosp/ and icu/"):
        prepare(tables / "hosp")
    set_cell(tables / "hosp/diagnoses_icd.csv", "icd_version", 1, "11")
    with refused("diagnoses_icd.csv, line 3, column icd_version", "9 or 10"):
        prepare(tables, config="clean")
    set_cell(tables / "hosp/patients.csv", "anchor_age", 1, "old")
    with refused("patients.csv, line 3, column anchor_age", "plain number"):
        prepare(tables)
    edit_table(tables / "icu/chartevents.csv", lambda t: t.drop(columns="valuenum"))
    with refused("chartevents.csv has no column valuenum"):
        prepare(tables, config="clean")
    shutil.copy(tables / "icu/icustays.csv", tables)
    with refused("icustays.csv", "two copies"):
        prepare(tables)


def test_references_folder_needs_its_stay_id(tmp_path):
    folder = made_up.write_benchmark_folder(tmp_path / "phenotyping")
    expected = examples(mimic3_phenotyping.prepare(folder))
    with refused("already has its bugs", "--config benchmark"):
        prepare(folder)
    with refused("listfile.csv has no column stay_id"):
        prepare(folder, config="benchmark")
    for path in folder.rglob("*listfile.csv"):
        edit_table(path, lambda rows: rows.assign(stay_id=rows.index))
    np.testing.assert_equal(examples(prepare(folder, config="benchmark")), expected)
    with pytest.warns(DataWarning, match="probably of MIMIC-IV"):
        mimic3_phenotyping.prepare(folder)


def test_resources_are_downloaded_or_found_in_a_clone(database, server, monkeypatch):
    (database.write() / resources.ICD10_EXTRACT).rename(
        database.folder / resources.ICD10_GROUPS
    )
    for name in (
        resources.ICD10_GROUPS,
        *resources.for_raw_tables(BENCHMARKS["mimic4_phenotyping"]),
    ):
        origin = resources.ORIGINS[name]
        served = server.folder / origin.commit / origin.folder / name
        served.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(database.folder / name, served)
        checksum = download.sha256(served.read_bytes())
        monkeypatch.setitem(resources.ORIGINS, name, origin._replace(checksum=checksum))
    for path in database.folder.glob("*.*"):
        path.unlink()
    cloned = prepare(database.folder, resources=server.folder / origin.commit)
    # The clone has every file but HCUP's table.
    assert [path.rpartition("/")[2] for path in server.requests] == [
        resources.ICD10_GROUPS
    ]
    assert stored(prepare(database.folder)) == stored(cloned)
    assert len(server.requests) == 4 and cloned.builder_config.name == "clean"


def test_tfds_loads_it_and_it_survives_pickling(database, tmp_path):
    config = tfds.download.DownloadConfig(manual_dir=database.write())
    test = tfds.load(
        "mimic4_phenotyping/clean",
        split="test",
        data_dir=tmp_path / "prepared",
        download_and_prepare_kwargs={"download_config": config},
    )
    assert [stay["series"].shape for stay in test] == [(4, 60)]
    again, builder = pickle.loads(pickle.dumps((prepare, prepare(database.folder))))
    assert stored(again(database.folder)) == stored(builder)


def test_an_unknown_version_is_not_held_to_the_published_counts():
    def compared(chart_rows, lab_rows):
        account = Account()
        account.rows.update(CHARTEVENTS=chart_rows, LABEVENTS=lab_rows)
        account.splits.update(train=41_000, validation=4_500, test=11_914)
        published.compare(account, BENCHMARKS["mimic4_phenotyping"])
        return account

    later = compared(313_000_000, 118_000_000)
    assert later.published["test stays"] == {"here": 11_914, "published": 11_914}
    assert not later.warnings and "version 1.0" in later.notes[0]
    with pytest.warns(DataWarning, match="ones: train and validation stays. Check"):
        compared(329_499_788, 122_103_667)


@pytest.mark.parametrize("counts", published.COUNTS["mimic4"][1:], ids=lambda c: c[0])
@pytest.mark.parametrize("table", ["CHARTEVENTS", "ICUSTAYS", None])
def test_a_table_that_is_cut_at_the_end_of_a_line_is_noticed(counts, table, recwarn):
    account = Account()
    account.rows.update(counts.rows | ({table: 1000} if table else {}))
    published.compare(account, BENCHMARKS["mimic4_mortality"])
    expected = f"{table} rows. Check that the files are complete, and of version "
    assert [warning.partition(": ")[2] for warning in account.warnings] == (
        [f"{expected}{counts.version}."] if table else []
    )


def test_simulated_tables_are_known_as_such_and_have_the_real_form(tmp_path):
    folder = simulate(tmp_path / "tables", stays=7, full_load=True)
    (folder / "SIMULATED.md").unlink()
    about = prepare(folder).info.metadata
    assert about["simulated"] and about["account"]["stays"]["kept"] == 7
    chart, lab = (
        read_text_table(folder / path)
        for path in ("icu/chartevents.csv", "hosp/labevents.csv")
    )
    items = np.append(chart.itemid, lab.itemid).astype(int)
    assert 0.15 < np.isin(items, list(VARIABLE_OF_ITEM)).mean() < 0.19
    assert 0.2 < len(lab) / len(items) < 0.3
    assert (lab.value[lab.itemid == "50931"] == "___").all()


def test_simulated_headers_are_the_real_ones(simulated4, shared):
    for path in simulated4.glob("*/*.csv"):
        real = shared("mimic-iv-demo") / path.parent.name / f"{path.name}.gz"
        ours, theirs = list(read_text_table(path)), list(read_text_table(real))
        assert ours == [column for column in theirs if column in ours]
        assert ours == theirs or not path.name.endswith("events.csv")


def test_simulator_leaves_other_tables_alone(database, simulated):
    with refused("the simulator did not write"):
        simulate(database.write(), stays=7)
    with refused("in MIMIC-III's form"):
        simulate(simulated, stays=7)
