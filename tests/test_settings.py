"""What derives from the one declaration of each setting."""

import inspect
import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest

import keras_caps as kc
from keras_caps import experiments, models
from keras_caps.experiments import InputError
from keras_caps.settings import ALGORITHMS, IMAGES, PHENOTYPING
from keras_caps_cli import flags
from keras_caps_cli.main import job_parser, main
from tests.backends import assert_all_close
from tests.images import bar_splits
from tests.test_stored_runs import STORED
from tests.toy_stays import SMALL, toy_cohort


@pytest.mark.integration
def test_one_line_adds_a_routing_and_disturbs_nothing_stored(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.new_routing", tmp_path],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert "Resuming after epoch 1" in done.stderr


@pytest.mark.parametrize("routing", ALGORITHMS)
def test_the_registry_has_each_layers_own_defaults(routing):
    def outputs(**options):
        keras.utils.set_random_seed(0)
        layer = kc.layers.ROUTINGS[routing](2, 4, as_published=True, **options)
        return layer(np.float32(np.random.default_rng(0).normal(size=(1, 5, 4))))

    settings = ALGORITHMS[routing].settings.values()
    declared = {s.name: s.default for s in settings if s.default is not None}
    assert_all_close(outputs(**declared), outputs(), 1e-7)


@pytest.mark.parametrize(
    "task, network",
    [(PHENOTYPING, models.phenotyping_network), (IMAGES, models.image_network)],
)
def test_a_networks_signature_shows_the_declared_defaults(task, network):
    shown = inspect.unwrap(network).__kwdefaults__
    shown = {
        name: value for name, value in shown.items() if name not in ("about", "head")
    }
    if "as_published" in shown:
        shown["scaled"] = not shown.pop("as_published")
    assert shown == {name: task.defaults()[name] for name in shown}


def test_help_shows_the_defaults_of_presets_networks_and_routings():
    def shown(job):
        return " ".join(job_parser(job).format_help().split())

    assert "(default: 0.003; physionet2012: 0.002; small-cohort: 0.005)" in shown(
        "phenotyping"
    )
    assert "(default: em: 3; dynamic: 3; agglomerative: 5" in shown("phenotyping")
    assert "(default: 4; capsnet: 32; matrix: 8; efficient: 16)" in shown(
        "image_classification"
    )


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"iterations": 2}, "spectral routing has no setting iterations"),
        ({"model": "em", "eta_end": 3}, "em routing has no setting eta_end"),
        ({"model": "dynamic", "temperature": 1}, "no setting temperature"),
        ({"model": "gru", "transform": "linear"}, "gru model has no setting transform"),
    ],
)
def test_another_routings_setting_is_refused(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        experiments.train_phenotyping(None, tmp_path, **settings)
    with pytest.raises(ValueError, match=message.rpartition("has ")[2]):
        models.phenotyping_network(models.SeriesEncoding(2), ["a"], **settings)


def test_what_a_baseline_or_a_cohort_has_no_use_for_is_named(tmp_path):
    with pytest.warns(UserWarning) as told:
        result = experiments.train_phenotyping(
            toy_cohort(),
            tmp_path,
            model="logistic",
            epochs=3,
            primary_weight=2,
            steps=6,
        )
    assert "no use for epochs." in str(told[0].message)
    assert "has no primary label" in str(told[1].message)
    assert result.metrics["routing_path"] is None


def test_the_plain_network_has_no_routing(tmp_path):
    with pytest.raises(InputError, match="plain network has no setting routing"):
        experiments.train_image_classifier({}, tmp_path, network="plain", routing="em")
    with pytest.raises(ValueError, match="no routing"):
        models.image_network((28, 28, 1), 3, network="plain", iterations=2)


def test_a_study_gives_a_setting_to_the_models_that_have_it(tmp_path, monkeypatch):
    def build(data, out, settings, **_):
        settings = {name: settings[name] for name in PHENOTYPING.settings}
        layer = data.network(settings).get_layer("core").get_layer("label_capsules")
        built[out.name] = getattr(layer, "iterations", None)
        return mock.Mock()

    built, plan = {}, "keras_caps.experiments.clinical.study.plan"
    monkeypatch.setattr(f"{plan}.run_once", build)
    for reporter in "Analysis", "comparison", "write_test_predictions", "_write":
        monkeypatch.setattr(f"{plan}.{reporter}", mock.MagicMock())
    monkeypatch.setattr(f"{plan}.report_test_split", mock.Mock())
    options = {"seeds": 1, "sweep_rates": [], "iterations": 2, "steps": 6}
    options |= {"preset": "physionet2012"}
    cohort = toy_cohort()
    with pytest.raises(InputError, match="no setting iterations"):
        experiments.study_phenotyping(cohort, tmp_path, models=["spectral"], **options)
    experiments.study_phenotyping(
        cohort, tmp_path, models=["spectral", "em"], **options
    )
    assert built == {"spectral-seed0": None, "em-seed0": 2}


def test_a_run_that_began_with_an_ignored_setting_goes_on(tmp_path, capsys):
    run = shutil.copytree(STORED / "interrupted", tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    record["settings"]["iterations"] = 2
    (run / "run.json").write_text(json.dumps(record))
    result = experiments.train_phenotyping(toy_cohort(), run, iterations=2, **SMALL)
    told, path = capsys.readouterr().err, result.metrics["routing_path"]
    assert "Resuming after epoch 1" in told
    assert path in ("kernel", "portable")
    assert f"Routing trains on the {path} path" in told


def test_a_run_records_the_path_of_its_steps_and_not_of_validation(
    tmp_path, monkeypatch
):
    call = kc.DynamicRouting.call

    def noting(layer, inputs, mask=None, training=None):
        paths.append("kernel" if training else "reference")
        return call(layer, inputs, training=training)

    paths = []
    monkeypatch.setattr(kc.DynamicRouting, "call", noting)
    monkeypatch.setattr(kc.DynamicRouting, "path_taken", property(lambda _: paths[-1]))
    experiments.train_image_classifier(bar_splits(), tmp_path, epochs=2, iterations=1)
    assert paths[-1] == "reference"
    assert (
        json.loads((tmp_path / "metrics.json").read_text())["routing_path"] == "kernel"
    )


def test_a_typed_routing_replaces_that_of_a_settings_file(tmp_path):
    path = tmp_path / "settings.json"
    path.write_text(json.dumps({"model": "spectral", "eta_end": 7, "dropout": 0.3}))
    words = ["--settings", str(path)]
    assert flags.parse(job_parser("phenotyping"), words).eta_end == 7
    found = flags.parse(job_parser("phenotyping"), [*words, "--model", "em"])
    assert (found.model, found.eta_end, found.dropout) == ("em", None, 0.3)


def test_a_switch_is_set_only_by_its_flag_or_a_settings_file(tmp_path):
    path = tmp_path / "settings.json"
    path.write_text(json.dumps({"summaries": True, "skip": False, "report": False}))
    for words, expected in {
        (): (None, None),
        ("--no-summaries",): (False, None),
        ("--settings", str(path)): (True, False),
    }.items():
        found = flags.parse(job_parser("phenotyping"), words)
        assert (found.summaries, found.skip) == expected


@pytest.mark.parametrize(
    "words, message",
    [
        ("--parts table --fixed 0.2", "--fixed has no use without temperature"),
        ("--routings dynamic --annealed 0.2", "without agglomerative"),
        ("--routings em", "give --parts table"),
    ],
)
def test_the_shapes_study_refuses_a_list_that_it_would_not_use(words, message):
    with pytest.raises(SystemExit, match=message):
        main(["shapes_study", *words.split()])


NETWORKS = {
    "images": lambda: models.image_network((12, 14, 3), 3, iterations=1),
    "plain": lambda: models.image_network((20, 20, 3), 3, network="plain"),
    "grouping": lambda: models.grouping_network(kc.DynamicRouting(4, 4, iterations=1)),
    "stays": lambda: models.phenotyping_network(
        models.SeriesEncoding(3), ["a", "b"], model="conv", steps=6
    ),
}


@pytest.fixture
def channels_first():
    yield lambda: keras.config.set_image_data_format("channels_first")
    keras.config.set_image_data_format("channels_last")


@pytest.mark.parametrize("name", NETWORKS)
def test_channels_first_gives_the_same_network(name, channels_first):
    expected = NETWORKS[name]()
    shape = [size or 8 for size in expected.input_shape]
    inputs = np.random.default_rng(0).random(shape, "float32")
    outputs = keras.tree.flatten(expected(inputs))
    channels_first()
    model = NETWORKS[name]()
    assert keras.config.image_data_format() == "channels_first"
    model.set_weights(expected.get_weights())
    for found, output in zip(keras.tree.flatten(model(inputs)), outputs, strict=True):
        np.testing.assert_array_equal(found, output)


def test_an_image_shape_with_its_channels_first_is_refused(channels_first):
    channels_first()
    with pytest.raises(ValueError, match=r"\[rows, columns, channels\]"):
        models.image_network((1, 28, 28), 10)
