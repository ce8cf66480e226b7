"""Every example, at a tiny size."""

import functools
import re
import runpy
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

import keras_caps as kc
import keras_caps_cli
from examples import recommendation, text_classification
from keras_caps import experiments
from tests.backends import assert_all_close
from tests.images import bar_splits, shape_splits, stroke_splits
from tests.toy_stays import SMALL, toy_cohort

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    """Gives the first decimal number of each printed line, by its title."""

    def run(name, *words):
        monkeypatch.setattr(sys, "argv", [name, *map(str, words)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        found = re.findall(r"^(.+?): .*?(-?\d+\.\d+)", capsys.readouterr().out, re.M)
        return {name: float(score) for name, score in found}

    return run


def test_quickstart(run):
    assert run("quickstart")["Test accuracy"] > 95


@pytest.mark.integration
def test_tune(run, tmp_path):
    scores = run("tune", "--max-trials", 2, "--epochs", 2, "--out", tmp_path)
    assert scores["Test accuracy"] > 50


def write_questions(folder):
    intents = np.resize(["card", "loan", "rate", "fee"], 600)
    texts = [f"my {intent} " + "please " * (n % 3) for n, intent in enumerate(intents)]
    table = pd.DataFrame({"text": texts, "category": intents})
    table.to_csv(folder / "train.csv", index=False)
    table[:60].to_csv(folder / "test.csv", index=False)


@pytest.mark.integration
def test_text_classification(run, tmp_path):
    write_questions(tmp_path)
    scores = run("text_classification", "--data", tmp_path)
    plain = [f"plain ({pooling})" for pooling in text_classification.POOLINGS]
    assert list(scores) == ["capsules (spectral)", *plain]
    assert min(scores.values()) > 90


@pytest.mark.parametrize("head", ["spectral", *text_classification.POOLINGS])
def test_padding_changes_no_score_of_an_encoders_tokens(head):
    tokens = np.float32(np.random.default_rng(0).normal(size=(2, 3, 8)))
    model = text_classification.build(head, tokens[0], 4)
    assert_all_close(model(np.pad(tokens, [(0, 0), (0, 2), (0, 0)])), model(tokens))


def test_joined_questions_have_different_intents(tmp_path):
    write_questions(tmp_path)
    table = text_classification.load(tmp_path, "test.csv")
    intents = np.unique(table["category"])
    found = text_classification.joined(table, intents, lambda texts, _: texts)
    for count, (texts, labels) in enumerate(found, 1):
        named = [[intent in text for intent in intents] for text in texts]
        np.testing.assert_array_equal(labels, named)
        assert set(labels.sum(axis=1)) == {count}


def write_ratings(folder):
    """Each user rates 12 films of one of ten genres, which have 15 each."""
    random, users = np.random.default_rng(0), np.arange(300).repeat(12)
    films = np.concatenate([random.permutation(15)[:12] for _ in range(300)])
    table = pd.DataFrame({"userId": users, "movieId": films + users // 30 * 15})
    table.assign(timestamp=range(len(table))).to_csv(folder / "ratings.csv")


@pytest.mark.integration
def test_recommendation(run, tmp_path):
    write_ratings(tmp_path)
    scores = run("recommendation", "--data", tmp_path)
    assert next(iter(scores)) == "capsules (MIND)" and len(scores) == 6
    assert scores.pop("plain (most popular)") < 30 < 90 < min(scores.values())


def test_a_history_holds_only_the_users_earlier_films():
    ratings = pd.DataFrame({"userId": [1, 2, 1, 2, 1], "film": [5, 6, 7, 8, 9]})
    histories, next_films = recommendation.examples(ratings)
    assert histories[:, -3:].tolist() == [[0, 0, 5], [0, 0, 6], [0, 5, 7]]
    assert next_films.tolist() == [7, 8, 9]


def test_a_hit_ignores_the_history_and_loses_a_tie():
    scores = np.tile(-np.arange(30.0), (3, 1))
    scores[2, :22] = 0
    data = np.array([[0, 0], [0, 1], [0, 0]]), np.array([21, 21, 1])
    assert recommendation.hits(scores, data).tolist() == [False, True, False]
    assert not recommendation.hits(scores * np.nan, data).any()


def test_the_data_is_downloaded_or_the_failure_is_explained(tmp_path, monkeypatch):
    (served := tmp_path / "ml-latest-small").mkdir()
    get_file = functools.partial(keras.utils.get_file, cache_dir=str(tmp_path))
    monkeypatch.setattr(keras.utils, "get_file", get_file)
    monkeypatch.setattr(text_classification, "URL", served.as_uri())
    monkeypatch.setattr(recommendation, "URL", f"{served.as_uri()}.zip")
    with pytest.raises(SystemExit, match="(?s)Could not read test.csv.*Give --data"):
        text_classification.load(None, "test.csv")
    with pytest.raises(SystemExit, match="(?s)Could not read ratings.csv.*Give --data"):
        recommendation.load(None)

    write_questions(served), write_ratings(served)
    shutil.make_archive(served, "zip", tmp_path, served.name)
    assert len(text_classification.load(None, "test.csv")) == 60
    assert len(recommendation.load(None)) == 3600


@pytest.mark.integration
def test_segmentation(run, monkeypatch):
    monkeypatch.setattr(experiments, "load_shapes", lambda limit: shape_splits(limit))
    assert list(run("segmentation", "--limit", 16, "--epochs", 1)) == [
        "capsules",
        "plain",
    ]


@pytest.mark.slow
def test_segmentation_learns(run, monkeypatch):
    monkeypatch.setattr(experiments, "load_shapes", lambda limit: shape_splits(limit))
    scores = run("segmentation", "--limit", 1000, "--epochs", 2)
    assert scores["capsules"] > 0.2 and scores["plain"] > 0.2


@pytest.mark.parametrize(
    "name, title",
    [
        ("image_classification", "Test accuracy"),
        ("several_objects", "Both objects right"),
    ],
)
@pytest.mark.integration
def test_the_examples_on_images_learn(name, title, run, monkeypatch):
    splits = stroke_splits()
    monkeypatch.setattr(experiments, "load_images", lambda *_, limit: splits)
    assert run(name)[title] > 80


@pytest.mark.integration
def test_shapes(run, monkeypatch):
    monkeypatch.setattr(experiments, "load_shapes", lambda limit: shape_splits(limit))
    assert run("shapes", "--limit", 1600)["Test AMI"] > 0.2


def test_a_network_of_ones_own_is_the_one_that_is_trained(tmp_path):
    def build(shape, classes, **_):
        head = keras.layers.Dense(classes, activation="sigmoid")
        images = keras.Input(shape)
        return keras.Model(images, head(keras.layers.Flatten()(images)))

    train = experiments.train_image_classifier
    assert train(bar_splits(), tmp_path, build=build, epochs=1)["weights"] == 145 * 3


def test_a_grouping_network_of_ones_own_is_the_one_that_is_trained(tmp_path):
    def build(_, **options):
        return kc.models.grouping_network(kc.DynamicRouting(3, 4, name="mine"))

    experiments.train_grouping(shape_splits(), tmp_path, build=build, epochs=1)
    assert keras.saving.load_model(tmp_path / "model.keras").get_layer("mine").built


def test_the_phenotyping_example_writes_out_the_capsules(run, monkeypatch):
    calls = []
    monkeypatch.setattr(keras_caps_cli, "load_cohort", lambda flags: None)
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

    for given in {}, {"hidden_capsules": 3, "capsule_dropout": 0.1}:
        assert layers(head=calls[0]["head"], **given) == layers(**given)
    with pytest.raises(ValueError, match="gru model has no setting head"):
        layers(head=calls[0]["head"], model="gru")


@pytest.mark.usefixtures("few_trees", "untraced")
@pytest.mark.integration
def test_a_head_of_ones_own_is_trained_in_every_fold(tmp_path):
    def head(features, routing, *, sizes, **_):
        made.append(keras.layers.Dense(sizes["label_capsules"], name="mine"))
        return made[-1](features)

    made, settings = [], SMALL | {"epochs": 1, "batch_size": 256, "verbose": False}
    result = experiments.train_phenotyping(
        toy_cohort(), tmp_path, head=head, folds=3, **settings
    )
    assert len(made) == 1 + 3 + 1  # The first is built only for the run's record.
    saved = result.model.get_layer("core").get_layer("mine")
    np.testing.assert_array_equal(saved.get_weights()[0], made[-1].get_weights()[0])
