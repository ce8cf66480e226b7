"""A whole study of a user's own tables: train, evaluate, recalibrate and explain."""

import json
import re
import shutil
from pathlib import Path

import keras
import keras_tuner
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_absolute_error, roc_auc_score

from keras_caps.experiments import (
    Cohort,
    InputError,
    evaluate_model,
    explain_model,
    predict_labels,
    train_phenotyping,
)
from keras_caps.experiments.clinical import held_out
from keras_caps.experiments.clinical.data.splitting import SPLITS
from keras_caps.tuning import PhenotypingHyperModel
from keras_caps.tuning.search import search
from keras_caps_cli.main import main
from tests.experiments.test_meds import write_folder
from tests.planted_stays import planted_tables
from tests.toy_stays import ODD_LABEL, SMALL, toy_tables

pytestmark = pytest.mark.usefixtures("few_trees")
STORED = Path(__file__).parents[1] / "stored" / "runs"
NETWORK = ["--steps=12", "--filters=8", "--features=32", "--capsule-dim=4"]
NETWORK += ["--epochs=12", "--learning-rate=0.01", "--batch-size=32", "--summaries"]
TITLES = {
    "average": "average of the models",
    "spectral": "spectral capsules",
    "logistic": "logistic regression",
    "trees": "gradient-boosted trees",
}
CLASSES = ["next=home", "next=nursing", "next=rehab"]


def command(*words):
    main([str(word) for word in words])


def saved(folder, events, labels):
    folder.mkdir(exist_ok=True)
    events.to_csv(folder / "events.csv", index=False)
    labels.to_parquet(folder / "labels.parquet")
    return ["--events", folder / "events.csv", "--labels", folder / "labels.parquet"]


def metrics_in(folder):
    return json.loads((folder / "metrics.json").read_text())


def assert_holds_no_stay(folder):
    for path in [
        folder / "metrics.json",
        *folder.glob("*.csv"),
        *folder.glob("*.html"),
    ]:
        assert not re.search(r"stay-\d|patient-\d", path.read_text("utf-8")), path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    events, labels = planted_tables(800)
    flags = saved(folder, events, labels.assign(prediction_time=11))
    command("phenotyping", *flags, *NETWORK, "--window=11", "--out", folder / "run")
    return folder / "run"


@pytest.fixture(scope="module")
def model(run):
    return keras.saving.load_model(run / "model.keras")


@pytest.fixture(scope="module")
def away():
    events, labels = planted_tables(400, seed=1, lift=3)
    return events, labels.assign(prediction_time=11)


def test_each_kind_of_label_is_learned_and_reported(run, model):
    metrics = metrics_in(run)
    test, usual = metrics["test"], metrics["label_frequency_baseline"]
    assert test["labels"]["death"]["auroc"] > 0.8
    assert test["classes"]["next"]["accuracy"] > 0.9
    assert test["numbers"]["days"]["mae"] < usual["numbers"]["days"]["mae"] / 2
    assert [*metrics["intervals"]] == [*TITLES.values()]
    for found in metrics["intervals"].values():
        assert found["death"]["auroc"]["low"] > 0.65
        assert found["days"]["spearman"]["low"] > 0.85

    events, labels = planted_tables(800)
    stays = Cohort.from_table(events, labels).stays.query("split == 'test'")
    labels = labels.set_index("id").loc[stays.index].assign(prediction_time=11)
    with pytest.warns(UserWarning, match="Left out 680 stay"):
        found = predict_labels(model, events, labels=labels).loc[stays.index]
    np.testing.assert_allclose(found[CLASSES].sum(axis=1), 1, rtol=1e-5)
    error = mean_absolute_error(labels["days"], found["days"])
    assert error == pytest.approx(test["numbers"]["days"]["mae"], rel=1e-4)

    page = (run / "report.html").read_text("utf-8")
    assert re.findall("<h2>(.*)</h2>", page) == [
        *("Who is in the cohort", "Scores", "Calibration", "Acting on a risk"),
        *("Subgroups", "What is missing", "Settings"),
    ]
    assert_holds_no_stay(run)


@pytest.mark.parametrize("end", [6, None])
def test_changing_an_event_after_the_prediction_time_changes_no_prediction(
    model, away, end
):
    events, labels = away
    labels = labels.assign(prediction_time=end or 99)
    last = end or 11  # With a later time, the model's window holds.
    before = predict_labels(model, events, labels=labels)
    changed = events.assign(value=events["value"].mask(events["time"] > last, 99))
    added = events[events["time"] == 0].assign(time=last + 0.001, value=99)
    for late in changed, pd.concat([events, added, added.assign(variable="new")]):
        found = predict_labels(model, late, labels=labels)
        pd.testing.assert_frame_equal(found, before, check_exact=True)
    in_time = events.assign(value=events["value"].mask(events["time"] == last, 40))
    with pytest.warns(UserWarning, match="far outside"):
        found = predict_labels(model, in_time, labels=labels)
    assert (found != before).any(axis=1).all()


@pytest.mark.usefixtures("untraced")
def test_another_site_is_scored_and_recalibrated(run, model, away, tmp_path, capsys):
    events, labels = (table.copy() for table in away)
    events.loc[events["variable"] == "pulse", "value"] += 8
    events = events[(events["variable"] != "temp") | (events["id"] < "stay-1-0200")]
    known = predict_labels(model, events, labels=labels)
    extra = events[events["time"] == 0].assign(variable="only here")
    flags = saved(tmp_path, pd.concat([events, extra]), labels)
    out = tmp_path / "out"
    with pytest.warns(UserWarning, match="Left out 'only here'"):
        command(
            "evaluate", run, *flags, "--recalibrate", "--threshold=0.3", "--out", out
        )
    assert "local gradient-boosted trees" in capsys.readouterr().out

    metrics, died = metrics_in(out), labels["death"] == "yes"
    assert metrics["test"].keys() == metrics_in(run)["test"].keys()
    auroc = roc_auc_score(died, known["death"])
    assert metrics["test"]["labels"]["death"]["auroc"] == pytest.approx(auroc, abs=1e-4)
    assert sorted(metrics["shifted"]) == ["pulse", "temp"]
    before, after, *_ = (
        found["death"]["predicted_over_observed"]
        for found in metrics["intervals"].values()
    )
    assert before["high"] < 0.85
    # A rising line changes no stay's rank, in the report or in the metrics.
    table = pd.read_csv(out / "performance.csv").set_index(["model", "label", "metric"])
    row = table.loc["the same, recalibrated", "death", "auroc"]
    assert list(row[["lead", "lead_low", "lead_high"]]) == [0, 0, 0]
    assert metrics["recalibrated"]["labels"]["death"]["auroc"] == pytest.approx(auroc)
    assert after["low"] < 1 < after["high"]
    assert set(pd.read_csv(out / "at_threshold.csv")["threshold"]) == {0.3}
    assert_holds_no_stay(out)

    copy = predict_labels(out, events, labels=labels)
    assert copy["death"].mean() == pytest.approx(died.mean(), abs=0.01)
    np.testing.assert_allclose(copy["days"], known["days"], rtol=1e-4)
    np.testing.assert_allclose(copy[CLASSES].sum(axis=1), 1, rtol=1e-5)


@pytest.mark.usefixtures("untraced")
def test_another_site_may_lack_a_label_and_have_a_new_category(model, away, tmp_path):
    events, labels = (table[table["id"] < "stay-1-0100"] for table in away)
    events = events.replace({"value": {"west": "south"}})
    with pytest.warns(UserWarning) as caught:
        found = evaluate_model(model, events, labels.drop(columns="days"), tmp_path)
    said = {str(w.message)[:21] for w in caught if w.category is UserWarning}
    assert said == {"The labels lack 'days", "Left out 'ward=south'"}
    assert found.metrics["test"]["numbers"]["days"]["mae"] is None
    local = predict_labels(tmp_path / "models/trees.keras", away[0], labels=away[1])
    assert local["days"].isna().all() and local["death"].notna().all()
    assert "days" not in str(found) and "ward=west" in found.metrics["shifted"]
    with pytest.raises(InputError, match="'away' is none of 'home', 'nursing'"):
        evaluate_model(model, away[0], away[1].assign(next="away"), tmp_path / "more")


@pytest.mark.usefixtures("untraced")
@pytest.mark.integration
def test_a_model_of_version_0_1_is_evaluated_and_explained(tmp_path):
    old = keras.saving.load_model(STORED / "finished/model.keras")
    events, labels = toy_tables(80)
    events.loc[events["variable"] == "map", "value"] += 15
    found = evaluate_model(old, events, labels, tmp_path / "a", recalibrate=True)
    assert found.metrics["shifted"] == ["map"]
    assert "trained on simulated stays" in str(found)
    risks = predict_labels(found.model, events)["fever"]
    assert risks.mean() == pytest.approx(labels["fever"].mean(), abs=0.01)
    why = explain_model(old, events, tmp_path / "b", stay="stay-0003")
    change = predict_labels(old, events)["fever"]["stay-0003"] - why.reference
    assert why.effects["effect"].sum() == pytest.approx(change, abs=1e-5)


@pytest.mark.parametrize("name", TITLES)
@pytest.mark.sampled("trees")
@pytest.mark.integration
def test_each_compared_model_is_saved_and_works_in_every_job(name, run, tmp_path):
    events, labels = planted_tables(800)
    table = pd.read_csv(run / "private/predictions.csv", index_col="id")
    labels = labels.set_index("id").loc[table.index].assign(prediction_time=11)
    assert list(table["death"]) == list(labels["death"] == "yes")
    assert list(table["patient"]) == list(labels["patient"])
    assert {*table["split"]} == {"test"}
    path, out = run / "models" / f"{name}.keras", tmp_path / "out"
    flags = saved(
        tmp_path, events[events["id"].isin(table.index)], labels.reset_index()
    )

    command("predict", path, *flags[1:], "--out", tmp_path / "risks.csv")
    found = pd.read_csv(tmp_path / "risks.csv", index_col="stay").loc[table.index]
    for label in "death", "days", *CLASSES:
        expected = table[f"{label}: {TITLES[name]}"]
        np.testing.assert_allclose(found[label], expected, rtol=1e-3, atol=1e-5)
    command("evaluate", path, *flags, "--out", out)
    scores = [metrics_in(x)["intervals"][TITLES[name]]["death"] for x in (run, out)]
    assert scores[1]["auroc"] == pytest.approx(scores[0]["auroc"], abs=1e-3)
    command("explain", path, *flags, "--sample=12", "--label=death", "--out", out / "y")
    assert pd.read_csv(out / "y/variables.csv")["variable"][0] == "lactate"


@pytest.mark.integration
def test_the_average_is_handed_over_unless_the_network_is_asked_for(tmp_path, capsys):
    events, labels = planted_tables(200)
    labels = labels[["id", "death"]].assign(SAPS=np.arange(200) % 7)
    flags = [*saved(tmp_path, events, labels), *NETWORK, "--epochs=1", "--model=conv"]
    flags += ["--existing-scores=SAPS", "--out", tmp_path / "run", "--overwrite"]
    command("phenotyping", *flags)
    told = capsys.readouterr().out
    assert "model.keras: the average of the models." in told
    assert "Whole stays were read" in told
    assert re.search("SAPS.* for death", told)
    assert "Against existing scores" in (tmp_path / "run/report.html").read_text(
        "utf-8"
    )
    command("phenotyping", *flags, "--hand-over=network", "--window=11")
    told = capsys.readouterr().out
    assert "model.keras: the convolutional network." in told
    assert "Whole stays" not in told
    assert keras.saving.load_model(tmp_path / "run/model.keras").name == "conv"
    with pytest.raises(InputError, match="`hand_over` must be one of"):
        train_phenotyping(
            Cohort.from_table(events, labels[["id", "death"]]),
            tmp_path,
            hand_over="best",
        )


@pytest.mark.integration
def test_only_the_test_split_is_evaluated_at_the_models_own_threshold(tmp_path, capsys):
    events, labels = planted_tables(400)
    labels = labels[["id", "death"]].assign(split=np.resize(SPLITS, 400))
    # Deaths are rarer in the test split than they were in training.
    labels = labels.drop(labels.query("split == 'test' and death == 'yes'").index[12:])
    events = events[events["id"].isin(labels["id"])]
    flags, run = saved(tmp_path, events, labels), tmp_path / "run"
    command("phenotyping", *flags, "--model=logistic", "--window=11", "--out", run)
    command("evaluate", run, *flags, "--out", tmp_path / "a")
    test = labels.query("split == 'test'")
    assert capsys.readouterr().out.count(f"{len(test)} test stays") == 2
    found = evaluate_model(run, events, labels, tmp_path / "b").metrics
    expected = metrics_in(run)["test"]["labels"]["death"]
    assert found["test"]["labels"]["death"] == pytest.approx(expected, rel=1e-4)
    left_out = pd.read_csv(tmp_path / "b/private/left_out_stays.csv")
    assert {*left_out["id"]} == {*labels["id"]} - {*test["id"]}

    frequency = (labels.query("split != 'test'")["death"] == "yes").mean()
    for folder in run, tmp_path / "a", tmp_path / "b":
        (threshold,) = {*pd.read_csv(folder / "at_threshold.csv")["threshold"]}
        assert threshold == pytest.approx(frequency, abs=0.005)
    with pytest.raises(InputError, match="no stay .* is in the test split"):
        evaluate_model(run, events, labels.assign(split="train"), tmp_path / "c")


@pytest.mark.usefixtures("untraced")
def test_a_stay_that_cannot_be_scored_is_named_and_gets_no_number(
    model, away, tmp_path
):
    events, labels = (table[table["id"] < "stay-1-0018"] for table in away)
    events = events[events["id"] != "stay-1-0003"]
    with pytest.warns(UserWarning, match="No score for 1 stay"):
        evaluate_model(model, events, labels, tmp_path)
    assert "stay-1-0003" not in (tmp_path / "private/predictions.csv").read_text()
    left_out = pd.read_csv(tmp_path / "private/left_out_stays.csv")
    assert left_out.to_numpy().tolist() == [["stay-1-0003", "labels and no events"]]
    for stay, message in ("stay-1-0003", "no stay"), (None, "stays of 10 patients"):
        with pytest.raises(InputError, match=message):
            explain_model(model, events, tmp_path / "why", labels=labels, stay=stay)


@pytest.mark.slow
@pytest.mark.usefixtures("without_workers")
def test_a_searchs_winner_is_what_training_with_its_settings_gives(tmp_path):
    events, labels = planted_tables(200)
    cohort = Cohort.from_table(events, labels[["id", "death"]], window=11)
    hypermodel = PhenotypingHyperModel(cohort, filters=4, features=4, epochs=1)
    search(hypermodel, tmp_path / "a", data="planted", tuner="random", max_trials=1)
    settings = json.loads((tmp_path / "a/settings.json").read_text())
    train_phenotyping(cohort, tmp_path / "b", **settings)
    for name in "model.keras", "models/spectral.keras":
        found, again = (predict_labels(tmp_path / x / name, events) for x in "ab")
        np.testing.assert_allclose(found, again, atol=1e-4)
    assert metrics_in(tmp_path / "a")["test_micro_auroc"] == pytest.approx(
        metrics_in(tmp_path / "b")["test"]["micro"]["auroc"]
    )


def test_a_stored_model_of_classes_and_numbers_predicts_as_it_did():
    events, _ = planted_tables(5, seed=3)
    found = predict_labels(STORED / "kinds.keras", events)
    np.testing.assert_allclose(found, np.load(STORED / "kinds.npy"), rtol=1e-4)


def test_arrays_get_a_report_too(tmp_path):
    series = np.random.default_rng(0).normal(size=(200, 3, 2))
    days = np.exp(series[:, -1, 0])
    options = {"label_names": ["days"], "kinds": {"days": "number"}}
    cohort = Cohort.from_arrays(series, days, **options)
    result = train_phenotyping(cohort, tmp_path, model="logistic", steps=3, report=True)
    assert result.metrics["test"]["numbers"]["days"]["spearman"] > 0.95
    assert "does not say which values" in (tmp_path / "report.html").read_text("utf-8")
    del result.metrics["intervals"]
    assert re.search(r"days: mean abs. error 0.\d+, baseline", str(result))


@pytest.mark.usefixtures("untraced")
def test_a_tiny_cohort_gets_no_figure_of_its_few_stays(model, tmp_path):
    events, labels = planted_tables(6, seed=2)
    with pytest.raises(InputError, match="trained with a prediction time"):
        evaluate_model(model, events, labels, tmp_path)
    evaluate_model(model, events, labels, tmp_path, already_cut=True)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<img" not in page
    assert not re.findall(r"<td>[^<]*\d\.\d[^%<]*<", page)
    with pytest.raises(InputError, match="Recalibration needs a label that 10"):
        labels["prediction_time"] = 11
        evaluate_model(model, events, labels, tmp_path / "more", recalibrate=True)


def test_a_cohorts_explanation_finds_each_planted_cause(model, away, tmp_path):
    events, labels = away
    for label, cause in {
        "days": "age",
        "next=home": "ward=",
        "death": "lactate",
    }.items():
        found = explain_model(
            model,
            events,
            tmp_path,
            labels=labels,
            label=label,
            sample=48,
            overwrite=True,
        )
        assert found.variables["variable"][0].startswith(cause)
        change = found.prediction - found.reference
        assert found.effects["effect"].sum() == pytest.approx(change, abs=1e-4)
    strongest = found.effects.nlargest(2, "size")
    assert {*zip(strongest["variable"], strongest["hour"], strict=True)} == {
        ("lactate", 8),
        ("lactate", 9),
    }


def test_one_stay_is_explained_by_the_command(run, model, away, tmp_path, capsys):
    events, labels = away
    at_eight = events.query("variable == 'lactate' and time == 8")
    stay, _, _, value = at_eight.loc[at_eight["value"].astype(float).idxmax()]
    flags = saved(tmp_path, events, labels)
    command("explain", run, *flags, "--stay", stay, "--out", tmp_path / "why")
    risk = predict_labels(model, events, labels=labels)["death"][stay]
    assert f"the risk of death is {risk:.3g}" in capsys.readouterr().out
    strongest = pd.read_csv(tmp_path / "why/effects.csv").nlargest(2, "effect")
    assert sorted(strongest.iloc[:, :3].to_numpy().tolist()) == [
        ["lactate", 8, value],
        ["lactate", 9, value],
    ]
    assert (tmp_path / "why/effects.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("untraced")
def test_cross_validation_scores_every_stay_once_and_resumes(tmp_path, monkeypatch):
    events, labels = planted_tables(120)
    labels[ODD_LABEL] = np.random.default_rng(5).random(120) < 0.5
    cohort = Cohort.from_table(events, labels.drop(columns="next"), simulated=True)
    options = {"model": "logistic", "steps": 12, "verbose": False}

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(held_out.CrossValidation, "report", stop)
        train_phenotyping(cohort, tmp_path, folds=3, **options)
    with pytest.raises(InputError, match="folds was 3"):
        train_phenotyping(cohort, tmp_path, folds=4, **options)
    monkeypatch.setattr(held_out.CrossValidation, "_train", stop)
    result = train_phenotyping(cohort, tmp_path, folds=3, **options)

    metrics = result.metrics
    assert "120 stays in 3 folds" in str(result)
    assert [fold["labels"]["death"]["known"] for fold in metrics["folds"]] == [40] * 3
    assert metrics["test"]["labels"]["death"]["known"] == 120
    for found in metrics["intervals"].values():
        assert found["death"]["auroc"]["low"] > 0.6
        # A model that had seen these stays would seem to predict a coin's toss.
        assert found[ODD_LABEL]["auroc"]["low"] < 0.5
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "Fold by fold" in page and "are simulated" in page and "<b>" not in page
    assert_holds_no_stay(tmp_path)
    table = pd.read_csv(tmp_path / "private/predictions.csv")
    assert sorted(table["id"]) == sorted(labels["id"])
    assert table.groupby("patient")["fold"].nunique().max() == 1
    first = table.query("fold == 1")
    auroc = roc_auc_score(first["death"], first["death: logistic regression"])
    assert auroc == pytest.approx(metrics["folds"][0]["labels"]["death"]["auroc"])


@pytest.mark.integration
def test_a_search_of_a_number_goes_by_its_rank_correlation():
    events, labels = planted_tables(200)
    cohort = Cohort.from_table(events, labels[["id", "days"]])
    hypermodel = PhenotypingHyperModel(cohort, **SMALL | {"epochs": 4, "steps": 12})
    space = keras_tuner.HyperParameters()
    model = hypermodel.build(space)
    assert hypermodel.fit(space, model, verbose=0)[hypermodel.objective.name] > 0.3
    error = abs(predict_labels(model, cohort.test.series) - cohort.test.labels).mean()
    found = hypermodel._test(model)["test"]["numbers"]["days"]["mae"]
    assert found == pytest.approx(error.item(), rel=1e-4)


@pytest.mark.usefixtures("untraced")
def test_a_meds_folder_is_trained_on_and_scored(tmp_path):
    events, labels = planted_tables(60)
    subject = dict(zip(labels["id"], range(60), strict=True))
    timed = events.dropna().assign(id=events["id"].map(subject))
    rows, stays = list(timed.itertuples(index=False)), [(n, 9) for n in range(60)]
    died = list(labels["death"] == "yes")
    home = write_folder(tmp_path / "home", rows, stays, boolean_value=died)
    flags = ["--history=3", "--variables=2", "--model=logistic", "--steps=4"]
    command("phenotyping", "--meds", home, *flags, "--out", tmp_path / "run")
    assert metrics_in(tmp_path / "run")["data"]["channels"] == 4

    # Another site has other events outside the history, and another name for the task.
    rows = [(*row[:3], row[3] if 6 <= row[1] <= 9 else 99) for row in rows]
    away = write_folder(tmp_path / "away", rows, stays, boolean_value=died)
    (away / "labels/death.parquet").rename(away / "labels/mortality.parquet")
    model = keras.saving.load_model(tmp_path / "run/model.keras")
    risks = predict_labels(model, home)
    pd.testing.assert_frame_equal(predict_labels(model, away), risks)
    order = [int(name.partition("@")[0]) for name in risks.index]
    found = evaluate_model(model, away, None, tmp_path / "out").metrics["test"][
        "labels"
    ]
    auroc = roc_auc_score(np.array(died)[order], risks["death"])
    assert found["death"]["auroc"] == pytest.approx(auroc) and auroc > 0.8


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("phenotyping --events e.csv", "needs --events FILE and --labels FILE"),
        ("phenotyping --window 24", "needs --events FILE"),
        ("phenotyping TABLES --dataset physionet2012", "--dataset is for a dataset"),
        ("phenotyping TABLES --kinds days=big", "A kind must be one of"),
        ("phenotyping TABLES --history 24", "--history is for --meds"),
        ("tune --task shapes TABLES", "--events is not for --task shapes"),
        ("evaluate RUN TABLES --out RUN --overwrite", "holds the run of"),
        ("explain RUN TABLES --out RUN --overwrite", "holds the run of"),
        ("evaluate RUN TABLES --subgroups site", "no column 'site'"),
        ("explain RUN TABLES --label next", "no label 'next', only .*'next=home'"),
        ("explain RUN TABLES --stay nobody", "labels have no stay 'nobody'"),
    ],
)
def test_bad_flags_end_with_one_message(run, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "RUN")
    tables = " ".join(map(str, saved(Path("in"), *planted_tables(20))))
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        command(*words.replace("TABLES", tables).split())
    assert Path("RUN/model.keras").exists() and not Path("runs").exists()
