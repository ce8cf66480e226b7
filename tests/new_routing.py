"""Adds a routing by one line, and uses it. Run in a fresh process, with a folder.

It also adds a setting to a task. Neither may disturb what the first release stored.
"""

import shutil
import sys
import types
from pathlib import Path

LINE = """
    "mean": Registered("__main__:MeanRouting", ITERATIONS(1),
                       Setting("gain", 2.0, POSITIVE, "of the mean", Between(3, 9))),
"""
SETTING = 'Setting("novelty", 7, COUNT, "a later setting", (7, 8)),'

source = (Path(__file__).parents[1] / "keras_caps" / "settings.py").read_text()
source = source.replace('    "em": Registered(', LINE + '    "em": Registered(')
source = source.replace('Setting("loss",', SETTING + 'Setting("loss",')
sys.modules["keras_caps.settings"] = types.ModuleType("keras_caps.settings")
exec(source, vars(sys.modules["keras_caps.settings"]))


def __getattr__(name):
    """Gives the layer when the registry asks, as a module of the package would."""
    if name != "MeanRouting":
        raise AttributeError(name)
    from keras import ops

    from keras_caps.layers.routing import Routing

    class MeanRouting(Routing):
        def __init__(self, *sizes, iterations=1, gain=2.0, **kwargs):
            super().__init__(*sizes, **kwargs)
            self.gain = gain

        def route(self, votes, activation):
            pose = self.gain * ops.mean(votes, axis=2)
            return pose, ops.sigmoid(ops.sum(pose, axis=-1))

    return MeanRouting


def gains(model):
    return [layer.gain for layer in model._flatten_layers() if hasattr(layer, "gain")]


def check(folder):
    import keras_tuner
    import pytest
    import tensorflow as tf

    from keras_caps import experiments, tuning
    from keras_caps.tuning import worker
    from keras_caps_cli.main import job_parser
    from tests import test_stored_tasks as stored
    from tests.images import bar_splits, shape_splits
    from tests.toy_stays import SMALL, toy_cohort

    tf.config.run_functions_eagerly(True)  # The few steps take less than a trace.
    for job, flag in {
        "phenotyping": "--model",
        "image_classification": "--routing",
        "shapes": "--routing",
        "phenotyping_study": "--models",
    }.items():
        assert job_parser(job).parse_args([flag, "mean", "--gain=3"]).gain == 3
    assert job_parser("shapes_study").parse_args(["--routings", "mean"])

    for hypermodel in (
        tuning.PhenotypingHyperModel(toy_cohort(), steps=6),
        tuning.ImageHyperModel(bar_splits()),
        tuning.GroupingHyperModel(shape_splits(8)),
    ):
        hp = keras_tuner.HyperParameters()
        hypermodel.declare_hyperparameters(hp)
        space = {found.name: found for found in hp.space}
        assert "mean" in space["routing"].values
        assert space["gain"].conditions[0].values == ["mean"]
        assert (space["gain"].min_value, space["gain"].max_value) == (2, 9)
        hp.values |= {"routing": "mean", "gain": 5.0}
        assert gains(hypermodel.build(hp)) == [5]
    with pytest.raises(experiments.InputError, match="em routing has no setting gain"):
        experiments.train_grouping({}, folder, routing="em", gain=3)

    run = shutil.copytree(stored.STORED / "interrupted", folder / "run")
    with pytest.raises(experiments.InputError, match="novelty was 7 and is now 8"):
        experiments.train_phenotyping(toy_cohort(), run, novelty=8, **SMALL)
    experiments.train_phenotyping(toy_cohort(), run, **SMALL)

    out = shutil.copytree(stored.STORED / "unfinished-random", folder / "search")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "keras_caps.tuning.search.run_search", lambda job, *_: worker._work(job)
        )
        stored.search_in(out, "random")
    assert stored.space_and_draws(out) == stored.ending("unfinished-random")


if __name__ == "__main__":
    check(Path(sys.argv[1]))
