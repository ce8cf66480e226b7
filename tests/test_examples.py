"""The examples that build their own networks, at a tiny size."""

import re
import runpy
import sys
from pathlib import Path

import keras
import keras_tuner
import numpy as np
import pytest

import keras_caps as kc
from keras_caps import experiments
from keras_caps.experiments.images.classification import build_classifier
from keras_caps.experiments.shapes.grouping import build_grouping
from keras_caps.tuning import search
from keras_caps_cli import cohorts, image_data
from keras_caps_cli.jobs import tune
from tests.backends import assert_all_close
from tests.images import bar_splits, shape_splits, write_idx
from tests.toy_stays import SMALL, toy_cohort

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    """Gives a script's variables, and the first number after each name it printed."""

    def run(name, *words):
        monkeypatch.setattr(sys, "argv", [name, *map(str, words)])
        variables = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        found = re.findall(r"^(\w+): .*? (\d+\.\d+)", capsys.readouterr().out, re.M)
        return variables, {name: float(score) for name, score in found}

    return run


def test_text_classification(run, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run("text_classification", "--data", tmp_path)
    assert "has no file computers" in capsys.readouterr().err
    for topic in (
        "computers",
        "definitions",
        "politics",
        "science",
        "songs-poems",
        "work",
    ):
        texts = [f"{topic} " * (1 + n % 5) + f"number {n}" for n in range(60)]
        (tmp_path / topic).write_text("\n%\n".join([*texts, texts[0], ""]))
    variables, scores = run("text_classification", "--data", tmp_path, "--epochs", 4)
    assert len(variables["texts"]) == 6 * 60
    assert scores["capsules"] > 90 and scores["plain"] > 90


def test_recommendation(run):
    variables, scores = run("recommendation", "--users", 3000, "--epochs", 2)
    assert scores["capsules"] > 10 and scores["plain"] > 10  # 2 by chance
    for with_capsules in True, False:
        _, server = variables["recommender"](with_capsules)
        padded, short = np.int32([[7, 3, 9, 0, 0]]), np.int32([[7, 3, 9]])
        assert_all_close(server(padded), server(short), 1e-7)


@pytest.mark.slow
def test_segmentation(run, monkeypatch):
    monkeypatch.setattr(experiments, "load_shapes", lambda limit: shape_splits(limit))
    _, scores = run("segmentation", "--limit", 1000, "--epochs", 2)
    assert scores["capsules"] > 0.2 and scores["plain"] > 0.2


def test_the_image_example_writes_out_the_small_network(run, monkeypatch, tmp_path):
    def train(splits, out, *, build, **settings):
        builders.append(build)
        return {"test_accuracy": 0}

    builders = []
    monkeypatch.setattr(experiments, "train_image_classifier", train)
    run("image_classification", "--data", write_idx(tmp_path))

    def layers(settings, *build):
        keras.backend.clear_session(
            free_memory=False
        )  # so that the layers' names repeat
        return build_classifier(bar_splits(), settings, *build).get_config()

    for routing in kc.layers.ROUTINGS:
        settings = {"routing": routing, "capsule_dropout": 0.1, "capsule_types": 2}
        assert layers(settings, *builders) == layers(settings)


def test_a_network_of_ones_own_is_the_one_that_is_trained(tmp_path):
    def build(shape, classes, **_):
        head = keras.layers.Dense(classes, activation="sigmoid")
        images = keras.Input(shape)
        return keras.Model(images, head(keras.layers.Flatten()(images)))

    train = experiments.train_image_classifier
    assert train(bar_splits(), tmp_path, build=build, epochs=1)["weights"] == 145 * 3


def test_the_shapes_example_writes_out_the_small_network(run, monkeypatch):
    def train(splits, out, *, build, **settings):
        builders.append(build)
        return {"test_ami": 0}

    builders = []
    monkeypatch.setattr(experiments, "train_grouping", train)
    monkeypatch.setattr(image_data, "load_shapes", lambda limit: None)
    run("shapes")
    splits = shape_splits()
    written, built = (
        build_grouping(splits, {"primary_dim": 6}, build)(splits["test"][0][:4] * 1.0)
        for build in (*builders, None)
    )
    assert list(written) == list(built)
    assert_all_close(list(written.values()), list(built.values()), 1e-7)


def test_a_grouping_network_of_ones_own_is_the_one_that_is_trained(tmp_path):
    def build(_, **options):
        return kc.models.grouping_network(kc.DynamicRouting(3, 4, name="mine"))

    experiments.train_grouping(shape_splits(), tmp_path, build=build, epochs=1)
    assert keras.saving.load_model(tmp_path / "model.keras").get_layer("mine").built


def test_the_phenotyping_example_writes_out_the_capsules(run, monkeypatch):
    calls = []
    monkeypatch.setattr(cohorts, "load_cohort", lambda flags: None)
    monkeypatch.setattr(
        experiments, "train_phenotyping", lambda *_, **given: calls.append(given)
    )
    run("phenotyping")
    run("phenotyping", "--model", "gru")
    assert "head" not in calls[1]

    def layers(**settings):
        keras.backend.clear_session(free_memory=False)
        encoding = kc.models.SeriesEncoding(2)
        return kc.models.phenotyping_network(encoding, ["a"], **settings).get_config()

    for given in {}, {"model": "em", "hidden_capsules": 3, "capsule_dropout": 0.1}:
        assert layers(head=calls[0]["head"], **given) == layers(**given)
    with pytest.raises(ValueError, match="gru model has no setting head"):
        layers(head=calls[0]["head"], model="gru")


def test_the_tuning_example_searches_the_capsules_that_it_writes_out(run, monkeypatch):
    monkeypatch.setattr(tune, "load_cohort", lambda flags: toy_cohort())
    monkeypatch.setattr(search, "search", lambda *_, **options: "")
    variables, _ = run("tune")
    hp = keras_tuner.HyperParameters()
    hp.Fixed("capsule_dropout", 0.1)

    def layers(hypermodel):
        keras.backend.clear_session(free_memory=False)
        return hypermodel.build(hp).get_config()

    written = variables["hypermodel"]
    assert written._head is variables["capsules"]
    assert layers(written) == layers(tune.make_hypermodel(variables["flags"])[0])


@pytest.mark.usefixtures("few_trees", "untraced")
def test_a_head_of_ones_own_is_trained_in_every_fold(tmp_path):
    def head(features, routing, *, sizes, **_):
        made.append(keras.layers.Dense(sizes["label_capsules"], name="mine"))
        return made[-1](features)

    made, settings = [], SMALL | {"epochs": 1, "batch_size": 256, "verbose": False}
    result = experiments.train_phenotyping(
        toy_cohort(), tmp_path, head=head, folds=3, **settings
    )
    assert len(made) == 3 + 1
    saved = result.model.get_layer("core").get_layer("mine")
    np.testing.assert_array_equal(saved.get_weights()[0], made[-1].get_weights()[0])
