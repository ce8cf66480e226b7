"""The real demo database, against what the benchmark's own scripts make of it."""

import gzip

import numpy as np
import pandas as pd
import pytest

from tests.builders.forms import FORMS
from tests.builders.helpers import (
    assert_same_stays,
    edit_table,
    examples,
    refused,
    stored,
)
from tfds_builders import DataWarning, read_stays
from tfds_builders.icu.databases import MIMIC3
from tfds_builders.mimic3_phenotyping import prepare

LISTS = {"train": "train", "validation": "val", "test": "test"}


@pytest.fixture(scope="module")
def golden(shared):
    arrays = dict(np.load(shared("mimic3-demo-golden") / "discretized_1h.npz"))
    header = arrays.pop("header").tolist()
    return header, {name: series.astype(np.float32) for name, series in arrays.items()}


@pytest.fixture(scope="module")
def build(shared):
    resources = shared("mimic3-benchmark-resources")
    return lambda source, **options: prepare(source, resources=resources, **options)


@pytest.fixture
def unpacked(shared, tmp_path):
    for name in MIMIC3.columns:
        packed = (shared("mimic-iii-demo") / f"{name}.csv.gz").read_bytes()
        (tmp_path / f"{name}.csv").write_bytes(gzip.decompress(packed))
    return tmp_path


def assert_matches(builder, lists, golden):
    header, arrays = golden
    got = examples(builder)
    assert builder.info.metadata["channel_names"] == header
    for split, prefix in LISTS.items():
        listed = pd.read_csv(lists / f"{prefix}_listfile.csv", index_col="stay")
        assert builder.info.metadata["label_names"] == list(listed)[1:]
        assert {n for n, e in got.items() if e["split"] == split} == set(listed.index)
        for name, row in listed.iterrows():
            np.testing.assert_array_equal(got[name]["labels"], row.iloc[1:])
            np.testing.assert_array_equal(got[name]["series"], arrays[name])
    return len(got)


def test_demo_gives_the_113_golden_stays(shared, build, golden):
    builder = build(shared("mimic-iii-demo"))
    assert assert_matches(builder, shared("mimic3-demo-golden"), golden) == 113
    account = builder.info.metadata["account"]
    assert list(account["stays"].values()) == [136, 10, 0, 11, 1, 0, 0, 1, 113]
    assert account["warnings"] == [] and not builder.info.metadata["simulated"]


def test_benchmark_folder_gives_its_12_stays(shared, golden):
    folder = shared("mimic3-demo-golden") / "benchmark-folder"
    assert assert_matches(prepare(folder), folder / "phenotyping", golden) == 12


def test_new_stays_are_read_as_the_dataset_has_them(shared, golden):
    with pytest.warns(DataWarning, match="136 read.*113 kept"):
        stays = read_stays(shared("mimic-iii-demo"), "mimic3_phenotyping")
    assert_same_stays(stays, golden[1])
    folder = shared("mimic3-demo-golden") / "benchmark-folder"
    stays = dict(read_stays(folder, "mimic3_phenotyping"))
    assert len(stays) == 12
    assert_same_stays(stays, {name: golden[1][name] for name in stays})


def test_clean_mends_the_labels_of_8_stays(shared, build):
    plain = examples(build(shared("mimic-iii-demo")))
    clean = examples(build(shared("mimic-iii-demo"), config="clean"))
    gained = [clean[name]["labels"] - plain[name]["labels"] for name in plain]
    assert np.min(gained) == 0 and np.any(gained, axis=1).sum() == 8


def test_mimic_iv_is_refused(shared):
    with refused("is MIMIC-IV", "MIMIC-III", "mimic4_phenotyping"):
        prepare(shared("mimic-iv-demo-headers"))


@pytest.mark.parametrize("table", ["DIAGNOSES_ICD", "D_ICD_DIAGNOSES"])
def test_real_codes_without_their_zeros_are_refused(build, unpacked, table):
    edit_table(
        unpacked / f"{table}.csv",
        lambda rows: rows.assign(icd9_code=rows.icd9_code.str.lstrip("0")),
    )
    with refused(f"{table}.csv, line", "leading zeros"):
        build(unpacked)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_demo_in_any_form(shared, build, unpacked, form):
    for path in list(unpacked.iterdir()):
        FORMS[form](path)
    assert stored(build(unpacked)) == stored(build(shared("mimic-iii-demo")))
