"""An interrupted run goes on as it began, or is refused."""

import json
import shutil
import stat
from unittest import mock

import keras
import pytest

import keras_caps as kc
from keras_caps import experiments
from keras_caps.experiments import InputError
from keras_caps.experiments.runs import training
from keras_caps.experiments.runs.network_digest import network_digest
from keras_caps.experiments.runs.run_folder import RunFolder, atomic
from keras_caps.experiments.runs.study import study_in_parts
from keras_caps.models import grouping_network, image_network
from keras_caps.settings import SHAPES
from keras_caps.tuning import PhenotypingHyperModel
from keras_caps.tuning.search import search
from tests.images import bar_splits, shape_splits
from tests.test_stored_0_2 import STORED
from tests.toy_stays import SMALL, toy_cohort


def record_in(folder):
    return json.loads((folder / "run.json").read_text())


def interrupt(job):
    """Stops a job when it has claimed its first file."""

    def stop(path, *_):
        path.touch()
        raise EOFError

    with (
        mock.patch.object(training, "_resume", stop),
        mock.patch("keras_caps.tuning.search.run_search", side_effect=EOFError),
        pytest.raises(EOFError),
    ):
        job()


def test_an_earlier_record_is_upgraded_once(tmp_path):
    out = shutil.copytree(STORED / "images" / "interrupted", tmp_path / "run")
    before = record_in(out)
    with pytest.raises(EOFError), RunFolder(out, before["settings"]):
        raise EOFError
    after = record_in(out)
    assert (before["keras_caps_run_format"], after["keras_caps_run_format"]) == (1, 2)
    assert after["settings"] == before["settings"]
    assert after["defaults"]["as_published"]
    with pytest.raises(EOFError), RunFolder(out, {}, defaults={"as_published": False}):
        raise EOFError
    assert record_in(out) == after


def test_a_setting_that_is_not_given_comes_from_the_record(tmp_path, capsys):
    def train(**settings):
        experiments.train_image_classifier(bar_splits(), tmp_path, **settings)

    interrupt(lambda: train(epochs=3, capsule_dim=4))
    interrupt(train)
    assert "began with: capsule_dim=4, epochs=3." in capsys.readouterr().err
    assert record_in(tmp_path)["settings"]["epochs"] == 3
    with pytest.raises(InputError, match="epochs was 3 and is now 6"):
        train(epochs=6)


def test_the_later_runs_of_an_earlier_study_have_its_defaults(tmp_path):
    out = shutil.copytree(STORED / "shapes_study" / "finished", tmp_path / "study")
    for run in out.glob("*/"):
        (run / "model.keras").unlink()

    def defaults(overwrite):
        with study_in_parts(out, "shapes", SHAPES, ("table.csv",), overwrite) as study:
            return study.folder.defaults

    assert defaults(overwrite=False)["as_published"]
    assert defaults(overwrite=True) == defaults(overwrite=False) == SHAPES.defaults()
    assert len(list(out.glob("*/metrics.json"))) == 2


def own_head(activation):
    def head(features, routing, *, sizes, **_):
        x = keras.layers.Activation(activation)(features)
        return keras.layers.Dense(sizes["label_capsules"])(x)

    return head


def clinical(out, activation):
    experiments.train_phenotyping(toy_cohort(), out, head=own_head(activation), **SMALL)


def searched(out, activation):
    hypermodel = PhenotypingHyperModel(toy_cohort(), head=own_head(activation), steps=6)
    search(hypermodel, out, data="toy", tuner="random", max_trials=1)


def images(out, activation):
    def build(*sizes, **options):
        model = image_network(*sizes, **options)
        scores = keras.layers.Activation(activation)(model.output)
        return keras.Model(model.input, scores)

    experiments.train_image_classifier(bar_splits(), out, build=build)


def shapes(out, activation):
    def build(routing, **options):
        config = routing.get_config() | {"iterations": 2 + (activation == "relu")}
        return grouping_network(routing.from_config(config), **options)

    experiments.train_grouping(shape_splits(32), out, build=build)


@pytest.mark.parametrize("job", [clinical, searched, images, shapes])
def test_a_run_with_a_network_of_the_users_resumes_with_no_other(job, tmp_path):
    for _ in range(2):
        interrupt(lambda: job(tmp_path, "relu"))
    with pytest.raises(InputError, match="own_network was"):
        job(tmp_path, "tanh")


def test_the_digest_sees_connections_and_arguments_but_no_names():
    def digest(scale=2.0, order=1, iterations=2):
        inputs = keras.Input((4, 4))
        pair = [inputs * scale, keras.layers.Dense(4)(inputs)][::order]
        routing = kc.DynamicRouting(2, 4, iterations=iterations)
        return network_digest(keras.Model(inputs, routing(pair[0] - pair[1])))

    assert digest() == digest()
    assert len({digest(), digest(3.0), digest(order=-1), digest(iterations=3)}) == 4


def test_only_its_owner_can_read_a_run(tmp_path):
    (tmp_path / "risks.csv").touch(0o600)
    with RunFolder(tmp_path / "run", {}) as run, atomic(tmp_path / "risks.csv") as path:
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        with RunFolder(run.claim("fold-1"), {}) as fold:
            fold.write_json("rows.json", [])
    assert [path for path in tmp_path.rglob("*") if path.stat().st_mode & 0o077] == []
