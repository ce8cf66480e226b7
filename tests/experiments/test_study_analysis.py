"""The study's tables, verdicts and report, from runs whose outcome is made up."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from keras_caps.experiments import Cohort, InputError, study_phenotyping
from keras_caps.experiments.clinical.study import plan, runs, verdicts
from keras_caps.experiments.clinical.study.runs import Run
from keras_caps.experiments.runs.errors import Diverged
from tests.planted_stays import planted_tables
from tests.toy_stays import ODD_LABEL, SMALL, toy_cohort

pytestmark = pytest.mark.usefixtures("few_trees")
# How far each model's logits lean towards the truth, by its last epoch.
SKILL = {"spectral": 1.5, "em": 0.1, "gru": 6.0, "no-skip": 1.5}


def made_up_run(data, out, *, settings, split, with_poses, **_):
    series, labels = getattr(data.cohort, split)
    generator = np.random.default_rng(settings["seed"])
    skill = SKILL[out.name.removeprefix("sweep-").split("-0")[0].split("-seed")[0]]
    if split == "validation" and settings["model"] == "spectral":
        skill -= 3 * (settings["learning_rate"] > 0.001)
    noise = generator.normal(size=labels.shape)
    # The second seed stops early.
    epochs = range(1, 4 - (settings["seed"] == 1))
    logits = [noise + skill * (2 * labels - 1) * n / len(epochs) for n in epochs]
    history = [
        {
            "loss": 1 / n,
            "batches": 7 * n,
            "best_epoch": n,
            "seconds": 2,
            "cpu_seconds": 1,
        }
        for n in epochs
    ]
    untrained = generator.normal(size=(len(labels), 3, 3))
    temperature = np.array([stay[-1, 3] for stay in series])[:, None, None]
    poses = {"untrained": untrained, "trained": untrained + 3 * temperature}
    scores = [1 / (1 + np.exp(-x)) for x in logits]
    return Run(settings["seed"], 9, history, scores, poses if with_poses else {})


@pytest.fixture(scope="module")
def cohort():
    return toy_cohort(primary_label=ODD_LABEL, name="<i>ward</i>")


@pytest.fixture(scope="module")
def study(cohort, tmp_path_factory):
    made = {}

    def remember(*arguments, **options):
        return made.setdefault(arguments[1].name, made_up_run(*arguments, **options))

    folder = tmp_path_factory.mktemp("study")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "run_once", remember)
        study_phenotyping(cohort, folder, models=list(SKILL), seeds=3, resamples=200)
    return folder, made


@pytest.mark.integration
def test_each_verdict_follows_its_evidence(study):
    assert list(pd.read_csv(study[0] / "verdicts.csv")["verdict"]) == [
        "held",  # converges faster
        "did not hold",  # stands higher rates
        "held",  # above EM
        "did not hold",  # above the GRU
        "cannot be told apart",  # the skip connection
        "not tested",  # the spread loss
        "held",  # poses
    ]


@pytest.mark.parametrize(
    "lead, verdict",
    [
        (1.0, "held"),
        (0.9, "cannot be told apart"),
        (-0.9, "cannot be told apart"),
        (-1.0, "did not hold"),
    ],
)
def test_a_verdict_needs_the_whole_interval_on_one_side(lead, verdict):
    resamples = lead + np.linspace(-1, 1, 201)
    assert verdicts.judge(np.append(lead, resamples), "lead")[0] == verdict


def test_tables_hold_means_over_seeds(cohort, study):
    folder, made = study
    labels = cohort.test.labels

    def auroc(model, rows=slice(None), epoch=-1):
        found = [made[f"{model}-seed{seed}"].scores[epoch][rows] for seed in range(3)]
        return np.mean(
            [metrics.roc_auc_score(labels[rows], p, average="micro") for p in found]
        )

    def value(table, condition):
        micro = f"target == 'Micro average' and metric == 'auroc' and {condition}"
        row = pd.read_csv(folder / f"{table}.csv").query(micro).squeeze()
        assert row["low"] < row["value"] < row["high"]
        return pytest.approx(row["value"], abs=1e-5)

    assert auroc("em") == value("scores", "model == 'em'")
    lead = auroc("spectral") - auroc("em")
    assert lead == value("differences", "first == 'spectral' and second == 'em'")
    women = np.array([stay[0, 2] == 0 for stay in cohort.test.series])
    assert auroc("em", women) == value(
        "subgroups", "model == 'em' and group == 'Female'"
    )
    curve = pd.read_csv(folder / "curves.csv").query("model == 'spectral'")
    assert list(curve["seconds"]) == [2, 4, 6]
    ends = [auroc("spectral", epoch=0), auroc("spectral")]
    assert list(curve["micro_auroc"].iloc[[0, -1]]) == pytest.approx(ends, abs=1e-5)
    shares = (
        pd.read_csv(folder / "pose_shares.csv").groupby("condition")["share"].mean()
    )
    assert shares["trained"] > 0.1 > shares["shuffled"] + shares["untrained"]


def test_report_stands_alone_and_keeps_text_as_text(study):
    page = (study[0] / "report.html").read_text("utf-8")
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * 6
    sections = re.findall("<h2>(.*)</h2>", page)
    assert sections[0] == "Who is in the cohort" and "claims" in sections[-2]
    assert "<b>" not in page and "<i>" not in page
    assert "&lt;b&gt;$\\nope$" in page
    assert "These stays are simulated" in page
    assert f"'{ODD_LABEL}" in set(pd.read_csv(study[0] / "scores.csv")["target"])


def test_nothing_describes_a_single_stay(study):
    for path in [study[0] / "report.html", *study[0].glob("*.csv")]:
        assert "stay-0" not in path.read_text("utf-8")
    assert pd.read_csv(study[0] / "subgroups.csv")["stays"].min() >= 10
    assert pd.read_csv(study[0] / "reliability.csv")["cases"].min() >= 10


def test_a_subgroup_needs_ten_cases_and_ten_others(cohort, study):
    found = pd.read_csv(study[0] / "subgroups.csv")
    scored = set(zip(found["group"], found["target"], strict=True))
    sex = np.array([stay[0, 2] for stay in cohort.test.series])
    for group, labels in (
        ("Female", cohort.test.labels[sex == 0]),
        ("Male", cohort.test.labels[sex == 1]),
    ):
        assert 0 < labels[:, 1].sum() < 10 or 0 < (1 - labels[:, 1]).sum() < 10
        assert (group, f"'{ODD_LABEL}") not in scored
        assert (group, "Micro average") in scored


def test_a_number_is_refused_before_any_run(tmp_path):
    with pytest.raises(InputError, match="'days' is a number.*days=ignore"):
        study_phenotyping(Cohort.from_table(*planted_tables(120)), tmp_path)


@pytest.mark.integration
def test_study_resumes_run_by_run_and_outlives_a_diverged_run(tmp_path, monkeypatch):
    cohort, started = toy_cohort(), []

    def diverge(model, *_, **__):
        started.append(model.name)
        raise KeyboardInterrupt if len(started) == 2 else Diverged("diverged")

    monkeypatch.setattr(runs, "fit_network", diverge)
    options = {"models": ["spectral", "conv"], "seeds": 1, "sweep_rates": []} | SMALL
    with pytest.raises(KeyboardInterrupt):
        study_phenotyping(cohort, tmp_path, **options | {"seeds": 5})
    report = study_phenotyping(cohort, tmp_path, **options)
    assert started == ["spectral", "conv", "conv"]
    assert "2 run(s) diverged" in report.read_text("utf-8")
    with pytest.raises(InputError, match="finished run"):
        study_phenotyping(cohort, tmp_path, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": ["gru"]}, "must include 'spectral'"),
        ({"seeds": 0}, "`seeds` must be at least 1"),
        ({"model": "em"}, "Use `models`"),
        ({"sweep_rates": [-1]}, "`learning_rate` must be"),
    ],
)
def test_bad_options_are_named_before_any_run(cohort, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        study_phenotyping(cohort, tmp_path, **options)
    assert not any(tmp_path.iterdir())
