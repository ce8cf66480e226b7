"""The demo databases, against what the references make of them for the other tasks."""

import numpy as np
import pandas as pd
import pytest

import tfds_builders
from tests.builders.helpers import assert_same_stays, examples, refused
from tfds_builders import DataWarning, mimic4_phenotyping, read_stays

LISTS = {"train": "train", "validation": "val", "test": "test"}
DEMOS = {"mimic3": "mimic-iii-demo", "mimic4": "mimic-iv-demo"}
GOLDEN = {
    "mimic4_phenotyping": ("mimic4-demo-golden", 112),
    "mimic3_mortality": ("mimic3-demo-golden-mortality", 57),
    "mimic4_mortality": ("mimic4-demo-golden-mortality", 54),
}


def build(shared, dataset, config="benchmark"):
    prefix = dataset.partition("_")[0]
    return getattr(tfds_builders, dataset).prepare(
        shared(DEMOS[prefix]),
        resources=shared(f"{prefix}-benchmark-resources"),
        config=config,
    )


def golden_series(folder):
    arrays = dict(np.load(folder / "discretized_1h.npz"))
    header = arrays.pop("header").tolist()
    return header, {name: series.astype(np.float32) for name, series in arrays.items()}


def golden_labels(folder):
    """Gives the list files as one table, by split and stay."""
    lists = {
        split: pd.read_csv(folder / f"{prefix}_listfile.csv", index_col="stay")
        for split, prefix in LISTS.items()
    }
    return pd.concat(lists).drop(columns=["period_length", "stay_id"], errors="ignore")


@pytest.mark.parametrize("dataset", GOLDEN)
def test_every_stay_equals_the_references(shared, dataset):
    folder, count = shared(GOLDEN[dataset][0]), GOLDEN[dataset][1]
    builder, (header, series) = build(shared, dataset), golden_series(folder)
    got, labels = examples(builder), golden_labels(folder)
    assert builder.name == dataset and len(got) == len(labels) == count
    for (split, name), row in labels.iterrows():
        assert got[name]["split"] == split
        np.testing.assert_array_equal(got[name]["labels"], row)
    assert_same_stays({name: stay["series"] for name, stay in got.items()}, series)
    about = builder.info.metadata
    assert about["channel_names"] == header
    assert about["label_names"] in (list(labels), ["In-hospital death"])
    assert about["account"]["warnings"] == [] and not about["simulated"]
    assert all("the benchmark's own" in n for n in about["account"]["notes"][1:])


@pytest.mark.parametrize("dataset", ["mimic4_phenotyping", "mimic4_mortality"])
def test_new_stays_are_read_as_the_dataset_has_them(shared, dataset):
    with pytest.warns(DataWarning, match="140 read.*by stay_id"):
        stays = read_stays(shared("mimic-iv-demo"), f"{dataset}/benchmark")
    assert_same_stays(stays, golden_series(shared(GOLDEN[dataset][0]))[1])


def test_clean_has_the_full_icd10_labels_and_the_hidden_glucose(shared):
    clean = build(shared, "mimic4_phenotyping", "clean")
    path = shared("mimic4-demo-golden") / "labels_full_ccs.csv"
    expected, got = pd.read_csv(path, index_col="stay"), examples(clean)
    assert got.keys() == set(expected.index)
    for name, row in expected.iterrows():
        np.testing.assert_array_equal(got[name]["labels"], row)
    plain = build(shared, "mimic4_phenotyping")
    glucose = [
        b.info.metadata["account"]["observed"]["Glucose"] for b in (plain, clean)
    ]
    assert glucose[0]["hours"] < glucose[1]["hours"]


@pytest.mark.parametrize("dataset", ["mimic3_mortality", "mimic4_mortality"])
def test_clean_mortality_agrees_where_the_demo_has_no_bug(shared, dataset):
    got = examples(build(shared, dataset, "clean"))
    expected = golden_labels(shared(GOLDEN[dataset][0])).y_true.droplevel(0)
    assert {name: stay["labels"][0] for name, stay in got.items()} == dict(expected)
    assert {stay["series"].shape for stay in got.values()} == {(48, 60)}


def test_mimic_iii_is_refused(shared):
    with refused("is MIMIC-III", "MIMIC-IV", "mimic3_phenotyping"):
        mimic4_phenotyping.prepare(shared("mimic-iii-demo"))
