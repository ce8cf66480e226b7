"""The study's hard cases, from runs whose outcome is made up, and one real pair."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from keras_caps.experiments import Cohort, InputError, study_phenotyping
from keras_caps.experiments.clinical.study import plan
from keras_caps.experiments.clinical.study.runs import Run
from tests.toy_stays import SMALL, toy_cohort

pytestmark = pytest.mark.usefixtures("few_trees")
BOTH = ["combinations", "tenth"]
SKILL = {"spectral": 1, "conv": 0, "logistic": 0.1, "tenth-logistic": 5}


@pytest.fixture(scope="module")
def cohort():
    generator = np.random.default_rng(0)
    labels = generator.choice([1, 0, -1], (1000, 3), p=[0.35, 0.6, 0.05])
    series = np.concatenate([labels, np.arange(1, 1001)[:, None]], axis=1)[:, None]
    return Cohort.from_arrays(series, labels)


@pytest.fixture(scope="module")
def study(cohort, tmp_path_factory):
    def made_up_run(data, out, *, settings, **_):
        name = out.name
        labels = data.cohort.test.labels
        skill = SKILL.get(name.partition("-seed")[0], SKILL[settings["model"]])
        noise = np.random.default_rng(len(made)).normal(size=labels.shape)
        risks = expit(noise + skill * labels)
        made[name] = data.cohort, settings, risks
        return Run(settings["seed"], 9, [], [risks / 2], {}, risks)

    made, folder = {}, tmp_path_factory.mktemp("study")
    options = {"models": ["spectral", "conv", "logistic"], "sweep_rates": []}
    options |= {"seeds": 3, "hard_seeds": 2, "resamples": 100}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "run_once", made_up_run)
        study_phenotyping(cohort, folder, hard_cases=BOTH, **options)
    return folder, made


@pytest.mark.integration
def test_no_combination_is_trained_or_validated_on(cohort, study):
    seen = study[1]["combinations-conv-seed1"][0]
    for split in "train", "validation":
        series, labels = getattr(seen, split)
        allowed = [y for y in getattr(cohort, split).labels if sum(y != 0) < 2]
        np.testing.assert_array_equal(labels, allowed)
        np.testing.assert_array_equal(labels, np.array(series)[:, 0, :3])
    assert seen.test is cohort.test


def test_each_seed_has_its_own_tenth_which_all_models_share(study):
    def stays(name):
        seen, settings, _ = study[1][name]
        assert (len(seen.validation.labels), settings["epochs"]) == (15, 100)
        return {stay[0, 3] for stay in seen.train.series}

    first = stays("tenth-spectral-seed0")
    assert len(first) == 70
    assert stays("tenth-logistic-seed0") == first != stays("tenth-logistic-seed1")
    assert "tenth-spectral-seed2" not in study[1]


def test_combinations_are_scored_on_the_cases_that_come_with_another(cohort, study):
    labels = cohort.test.labels
    rows = (labels[:, 0] == 0) | (
        (labels[:, 0] == 1) & (labels[:, 1:] == 1).any(axis=1)
    )

    def auroc(model):
        runs = [study[1][f"combinations-{model}-seed{seed}"] for seed in (0, 1)]
        return np.mean([roc_auc_score(labels[rows, 0], r[2][rows, 0]) for r in runs])

    table = pd.read_csv(study[0] / "hard_cases.csv", index_col=[0, 1, 2, 3])
    row = table.loc["combinations", "conv", "label 0", "auroc"]
    expected = auroc("conv"), auroc("spectral") - auroc("conv")
    np.testing.assert_allclose(row[["value", "lead"]], expected, atol=1e-5)


def test_capsules_are_ahead_only_if_they_lead_every_baseline(study):
    verdicts = pd.read_csv(study[0] / "verdicts.csv").tail(2)
    assert list(verdicts["verdict"]) == ["held", "did not hold"]
    assert "less logistic" in verdicts["evidence"].iloc[1]
    assert "A tenth of the data" in (study[0] / "report.html").read_text("utf-8")


def test_calibration_is_given_before_and_after(cohort, study):
    row = pd.read_csv(study[0] / "calibration.csv").query("model == 'logistic'").iloc[0]
    labels, risks = cohort.test.labels[:, 0], study[1]["logistic-seed0"][2][:, 0]
    ratio = risks[labels >= 0].sum() / (labels == 1).sum()
    assert [row["value"], row["before"]] == pytest.approx([ratio, ratio / 2], 1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hard_cases": "tenth"}, "must be among"),
        ({"hard_cases": ["tenth"], "models": ["spectral", "em"]}, "needs one of"),
        ({"hard_cases": ["tenth"]}, "leaves no validation stay"),
        ({"hard_cases": ["combinations"]}, "two or more labels, and there are 0"),
    ],
)
def test_what_cannot_be_tested_is_refused_before_any_run(options, message, tmp_path):
    stays = 100 if "models" in options else 30
    few = Cohort.from_arrays(np.ones((stays, 1, 1)), np.arange(stays) % 2)
    with pytest.raises(InputError, match=message):
        study_phenotyping(few, tmp_path, **options)
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_real_runs_on_a_tenth_of_a_table(tmp_path):
    options = {"models": ["spectral", "logistic"], "seeds": 1, "sweep_rates": []}
    study_phenotyping(toy_cohort(), tmp_path, hard_cases=["tenth"], **options, **SMALL)
    table = pd.read_csv(tmp_path / "hard_cases.csv")
    assert (table.query("target == 'fever' and metric == 'auroc'")["value"] > 0.7).all()
