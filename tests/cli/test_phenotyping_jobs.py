import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from keras_caps.experiments import (
    predict_labels,
    study_phenotyping,
    train_phenotyping,
)
from keras_caps.experiments.clinical.phenotyping_settings import complete
from keras_caps_cli.cohorts import load_cohort
from keras_caps_cli.jobs import phenotyping, phenotyping_study
from keras_caps_cli.main import job_parser, main
from tests.toy_stays import ODD_LABEL, SMALL, toy_cohort, toy_tables
from tfds_builders import mimic3_phenotyping

pytestmark = pytest.mark.usefixtures("few_trees")
EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]


def command(*words):
    main([str(word) for word in words])


def python(*words):
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def demo_flags(shared):
    data, resources = shared("mimic-iii-demo"), shared("mimic3-benchmark-resources")
    return [f"--data={data}", f"--resources={resources}"]


def test_flags_have_the_librarys_names_and_defaults():
    flags = job_parser("phenotyping").parse_args([])
    found = phenotyping.settings(flags)
    assert not found.pop("overwrite")
    assert complete(found) == complete({})
    found = phenotyping_study.settings(job_parser("phenotyping_study").parse_args([]))
    expected = complete({}) | study_phenotyping.__kwdefaults__
    assert found == {name: expected[name] for name in found}
    assert study_phenotyping.__kwdefaults__.keys() - found.keys() == {"verbose"}


def test_physionet_has_defaults_of_its_own_that_flags_override():
    words = ["--dataset=physionet2012", "--dropout=0"]
    settings = phenotyping.settings(job_parser("phenotyping").parse_args(words))
    del settings["overwrite"]
    settings = complete(settings)
    assert (settings["weight_decay"], settings["dropout"]) == (1, 0)


@pytest.mark.slow
def test_default_run_is_well_above_the_label_frequencies(tmp_path):
    command("phenotyping", "--out", tmp_path)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    baseline = metrics["label_frequency_baseline"]["micro"]["auroc"]
    assert metrics["test"]["micro"]["auroc"] > baseline + 0.08


@pytest.mark.filterwarnings("ignore:The benchmark's rules leave out")
@pytest.mark.usefixtures("untraced")
@pytest.mark.integration
def test_small_study_of_simulated_stays_and_its_model_on_new_ones(tmp_path, capsys):
    study = ["--stays=120", "--seeds=1", "--models", "spectral", "conv", "logistic"]
    study += ["--sweep-rates=0.01", "--sweep-epochs=1", "--resamples=50"]
    command("phenotyping-study", *study, *SMALL_FLAGS, "--out", tmp_path / "study")
    assert "The stays are simulated" in capsys.readouterr().out
    page = (tmp_path / "study/report.html").read_text("utf-8")
    assert "These stays are simulated" in page
    assert page.partition("<h2>The paper")[2].count("<img") == 4
    scores = pd.read_csv(tmp_path / "study/scores.csv")
    assert len(scores) == 3 * (2 + 25) * 3
    run = tmp_path / "study/spectral-seed0"
    micro = json.loads((run / "metrics.json").read_text())["test"]["micro"]["auroc"]
    assert scores["value"][0] == pytest.approx(micro, abs=1e-5)

    mimic3_phenotyping.simulate(tmp_path / "new", stays=30, seed=5)
    command("predict", run, tmp_path / "new", "--out", tmp_path / "scores.csv")
    assert "trained on simulated stays" in capsys.readouterr().err
    predicted = pd.read_csv(tmp_path / "scores.csv", index_col="stay")
    assert list(predicted) == list(scores["target"].unique()[2:])
    assert len(predicted) >= 30
    assert ((predicted > 0) & (predicted < 1)).all(axis=None)


@pytest.mark.parametrize(
    "model", ["spectral", pytest.param("em", marks=pytest.mark.slow)]
)
@pytest.mark.integration
def test_example_trains_on_the_demo_for_another_process_to_load(
    shared, tmp_path, model
):
    flags = [*demo_flags(shared), f"--model={model}", "--epochs=2", f"--out={tmp_path}"]
    assert "undefined" in python(EXAMPLES / "phenotyping.py", *flags)
    test = load_cohort(job_parser("phenotyping").parse_args(flags)).test
    errors = predict_labels(tmp_path, test.series).to_numpy() - test.labels
    reported = json.loads((tmp_path / "metrics.json").read_text())["test"]["labels"]
    briers = [row["brier"] for row in reported.values()]
    np.testing.assert_allclose(np.square(errors).mean(axis=0), briers, rtol=1e-4)


@pytest.mark.slow
def test_study_example_runs_every_model_on_the_demo(shared, tmp_path):
    flags = [*demo_flags(shared), *SMALL_FLAGS, "--seeds=1", f"--out={tmp_path}"]
    assert "report.html" in python(EXAMPLES / "phenotyping_study.py", *flags)
    assert len(pd.read_csv(tmp_path / "runs.csv")) == 7


@pytest.mark.slow
def test_physionet_keeps_unknown_lengths_of_stay_unknown(shared):
    flags = ["--dataset=physionet2012", f"--data={shared('physionet-2012')}"]
    cohort = load_cohort(job_parser("phenotyping").parse_args(flags))
    assert list((cohort.test.labels == -1).sum(axis=0)) == [0, 28, 0, 0]
    assert list((cohort.test.labels == 1).sum(axis=0)) == [341, 39, 878, 1199]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data=absent"], "absent"),
        (["--data=.", "--stays=9"], "--stays is the size of the simulated"),
        (["--resources=."], "given with --data"),
    ],
)
def test_bad_data_flags_end_with_one_message(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        command("phenotyping", *flags)
    assert not any(tmp_path.iterdir())


@pytest.fixture(scope="module")
def table_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return train_phenotyping(toy_cohort(), folder, model="logistic", steps=6)


def test_predict_scores_a_table_and_never_replaces_a_file_unasked(
    table_model, tmp_path
):
    events = toy_tables(3)[0].replace({"id": {"stay-0000": "=cmd", "stay-0001": "007"}})
    stays, out = tmp_path / "stays.csv", tmp_path / "out.csv"
    events.to_csv(stays, sep=";", decimal=",")
    command("predict", table_model.folder, stays, "--out", out)
    written = pd.read_csv(out, index_col="stay")
    assert list(written.index) == ["007", "'=cmd", "stay-0002"]
    assert list(written) == ["fever", f"'{ODD_LABEL}", "never"]
    np.testing.assert_allclose(written, predict_labels(table_model.model, events), 1e-5)

    with pytest.raises(SystemExit, match="out.csv exists"):
        command("predict", table_model.folder, stays, "--out", out)
    with pytest.raises(SystemExit, match="is an input"):
        command("predict", table_model.folder, stays, "--out", stays, "--overwrite")
    stays.write_text("id,time,variable,value\na,0,temp,37\na,1,pulse,80\n")
    with pytest.raises(SystemExit, match="line 3: the model knows"):
        command("predict", table_model.folder, stays, "--out", out, "--overwrite")
    pd.testing.assert_frame_equal(pd.read_csv(out, index_col="stay"), written)
