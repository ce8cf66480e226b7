"""The jobs take every MIMIC dataset through --dataset."""

import json

import pandas as pd
import pytest

from keras_caps.experiments import load_cohort
from keras_caps.experiments.clinical.held_out import CrossValidation
from keras_caps_cli.cohorts import DATASETS
from keras_caps_cli.main import main
from tests.builders.helpers import edit_table, read_text_table
from tests.toy_stays import SMALL
from tfds_builders import mimic4_mortality
from tfds_builders.icu.benchmarks import BENCHMARKS

SMALL_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]


@pytest.mark.parametrize("dataset", BENCHMARKS)
def test_prepare_simulates_each(dataset, capsys):
    assert dataset in DATASETS
    main(["prepare", "--dataset", dataset, "--stays=8"])
    out = capsys.readouterr().out
    assert "SIMULATED" in out and f"{dataset}/benchmark/" in out


@pytest.mark.filterwarnings("ignore:Cross-validation pools")
def test_folds_keep_a_mimic_patients_stays_together(tmp_path):
    tables = mimic4_mortality.simulate(tmp_path, stays=24)
    cohort = load_cohort("mimic4_mortality", tables)
    patients = cohort.stays["patient"]
    subjects = read_text_table(tables / "icu/icustays.csv").subject_id
    assert sorted(patients) == sorted(subjects) and not patients.is_unique
    for parts in CrossValidation(cohort, 3, seed=0).folds:
        assert (
            sum(patients.iloc[rows].nunique() for rows in parts) == subjects.nunique()
        )


def test_the_simulated_cohort_has_the_fingerprint_of_version_0_1():
    assert load_cohort(stays=30).fingerprint() == "884ab1c22b33f090"


@pytest.mark.filterwarnings("ignore:.*far outside", "ignore:This run has no use")
@pytest.mark.usefixtures("untraced")
def test_a_mortality_model_sees_nothing_after_hour_48(tmp_path):
    tables = mimic4_mortality.simulate(tmp_path / "tables", stays=24)
    run = tmp_path / "run"
    data = ["--dataset=mimic4_mortality", f"--data={tables}", "--config=clean"]
    main(["phenotyping", *data, *SMALL_FLAGS, "--model=conv", f"--out={run}"])
    metrics = json.loads((run / "metrics.json").read_text())
    assert list(metrics["test"]["labels"]) == ["In-hospital death"]
    stays = read_text_table(tables / "icu/icustays.csv").set_index("hadm_id")

    def risks_with_other_values(from_hour):
        def change(rows):
            began = pd.to_datetime(rows.hadm_id.map(stays.intime))
            is_late = pd.to_datetime(rows.charttime) - began > pd.Timedelta(
                hours=from_hour
            )
            is_late &= rows.valuenum != ""
            return rows.assign(value=rows.value.mask(is_late, "44"))

        for table in ("icu/chartevents.csv", "hosp/labevents.csv"):
            edit_table(tables / table, change)
        out = tmp_path / f"{from_hour}.csv"
        main(["predict", str(run), str(tables), f"--out={out}"])
        return pd.read_csv(out, index_col="stay")["In-hospital death"]

    untouched = risks_with_other_values(10_000)
    assert len(untouched) == 24
    assert risks_with_other_values(48).equals(untouched)
    assert (risks_with_other_values(47) != untouched).mean() > 0.5
