"""A search takes in the routings that it is given, and otherwise the first four."""

import shutil

import keras_tuner
import pytest

import keras_caps as kc
from keras_caps import tuning
from keras_caps.experiments import InputError
from keras_caps.tuning.search import search
from keras_caps_cli.jobs import tune
from keras_caps_cli.main import job_parser
from tests.images import bar_splits, shape_splits, write_idx
from tests.test_stored_tasks import STORED
from tests.toy_stays import toy_cohort

FIRST = ["spectral", "em", "dynamic", "agglomerative"]
FURTHER = [name for name in kc.layers.ROUTINGS if name not in FIRST]
HYPERMODELS = {
    "stays": lambda **x: tuning.PhenotypingHyperModel(toy_cohort(), steps=6, **x),
    "images": lambda **x: tuning.ImageHyperModel(bar_splits(), **x),
    "shapes": lambda **x: tuning.GroupingHyperModel(shape_splits(8), **x),
}


def declared(hypermodel):
    hp = keras_tuner.HyperParameters()
    hypermodel.declare_hyperparameters(hp)
    return hp, {found.name: found for found in hp.space}


@pytest.mark.parametrize("task", HYPERMODELS)
def test_a_task_searches_and_builds_the_routings_that_are_named(task):
    usual = declared(HYPERMODELS[task]())[1]["routing"].values
    assert usual == (FIRST[2:] if task == "shapes" else FIRST)
    hypermodel = HYPERMODELS[task](routings=FURTHER)
    for name in FURTHER:
        hp, space = declared(hypermodel)
        assert space["routing"].values == FURTHER
        assert space["iterations"].conditions[0].values == FURTHER[2:]
        hp.values["routing"] = name
        layers = hypermodel.build(hp)._flatten_layers()
        assert kc.layers.ROUTINGS[name] in map(type, layers)


def test_the_flag_reaches_the_hypermodel(tmp_path):
    words = [
        "--task=images",
        f"--data={write_idx(tmp_path)}",
        "--routings",
        "self",
        "em",
    ]
    hypermodel, _ = tune.make_hypermodel(job_parser("tune").parse_args(words))
    assert declared(hypermodel)[1]["routing"].values == ["self", "em"]


@pytest.mark.parametrize(
    "fixed",
    [
        {"routings": "self"},
        {"routings": []},
        {"routings": ["gru"]},
        {"routings": ["self"], "routing": "em"},
    ],
)
def test_a_senseless_list_is_refused(fixed):
    with pytest.raises(InputError, match="`routings`"):
        HYPERMODELS["images"](**fixed)


def test_a_stored_search_refuses_other_routings(tmp_path):
    out = shutil.copytree(STORED / "unfinished-random", tmp_path / "search")
    hypermodel = HYPERMODELS["stays"](
        filters=4, features=4, epochs=1, routings=["self"]
    )
    with pytest.raises(InputError, match=r"settings: routings was None and is now"):
        search(hypermodel, out, data="toy stays", tuner="random", max_trials=2, seed=3)
