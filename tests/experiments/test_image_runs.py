import functools
import json

import keras
import numpy as np
import pytest
from scipy import ndimage

from keras_caps import experiments
from keras_caps.experiments import InputError
from keras_caps.experiments.images.batches import shuffled_batches
from keras_caps.experiments.runs import training
from keras_caps.experiments.runs.settings import routing_options
from keras_caps.experiments.shapes import grouping as shapes
from keras_caps.experiments.shapes.score import connected_components, k_means
from keras_caps.experiments.shapes.study import ShapesStudy
from tests.images import bar_splits, shape_splits

QUICK = {"epochs": 2, "batch_size": 16, "iterations": 2}


def test_the_score_ignores_overlap_and_normalises_by_the_larger_entropy():
    true = np.repeat([0, 1, 2], 2000).reshape(1, 60, 100)
    found = np.repeat([0, 1, 0, 1, 2, 3], 1000).reshape(true.shape)
    # One bit is shared, of the two bits in four equal groups.
    assert experiments.grouping_scores(true, found) == pytest.approx([0.5], abs=1e-3)


@pytest.mark.parametrize("group", [connected_components, k_means])
def test_the_baselines_find_shapes_that_lie_apart(group):
    true = np.zeros((28, 28), int)
    true[:4, :4], true[20:, :4], true[10:14, 20:] = 1, 2, 3
    assert experiments.grouping_scores(true[None], group(true > 0)[None]) == [1]


def test_batches_go_through_every_example_before_any_repeats():
    batches = shuffled_batches(
        lambda x: x, (np.arange(10),), batch_size=2, steps=3, seed=0
    )
    seen = np.concatenate([b for epoch in range(4) for b in batches(epoch)])
    assert sorted(seen[:10]) == sorted(seen[10:20]) == list(range(10))
    assert list(seen[:10]) != list(seen[10:20])


@pytest.mark.parametrize("shift, mirror", [(1, False), (0, True), (1, True)])
def test_images_take_every_allowed_move_and_no_other(shift, mirror):
    image = np.arange(1, 41, dtype="uint8").reshape(4, 5, 2)
    batches = shuffled_batches(
        lambda *pair: pair,
        (np.stack([image] * 400), np.arange(400)),
        batch_size=400,
        steps=1,
        seed=0,
        shift=shift,
        mirror=mirror,
    )
    (first, labels), (again, _), (second, _) = (
        next(batches(epoch).as_numpy_iterator()) for epoch in (0, 0, 1)
    )
    offsets = range(-shift, shift + 1)
    assert {moved.tobytes() for moved in first} == {
        ndimage.shift(side, (down, right, 0), order=0).tobytes()
        for side in [image, image[:, ::-1]][: 1 + mirror]
        for down in offsets
        for right in offsets
    }
    assert sorted(labels) == list(range(400))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, second)


def test_routing_settings_become_schedules_and_foreign_ones_are_refused(tmp_path):
    settings = {"temperature": 0.1, "temperature_start": 0.9}
    falling = routing_options(settings | {"routing": "agglomerative"}, 10)[
        "temperature"
    ]
    assert [float(falling(step)) for step in (0, 5, 10)] == pytest.approx(
        [0.9, 0.3, 0.1]
    )
    train = functools.partial(experiments.train_image_classifier, {}, tmp_path)
    for other in ("em", "dynamic"):
        with pytest.raises(InputError, match="no setting temperature"):
            train(routing=other, **settings)
    with pytest.raises(InputError, match="Received: routing='EM'"):
        train(routing="EM", **settings)


@pytest.mark.parametrize("iterations, final", [(3, 0.03), (15, 0.09)])
def test_grouping_anneals_to_a_temperature_that_suits_its_iterations(iterations, final):
    settings = {"iterations": iterations, "epochs": 4}
    model = shapes.build_grouping(shape_splits(32), settings)
    (falling,) = (x.temperature for x in model.layers if hasattr(x, "temperature"))
    assert [float(falling(0)), float(falling(4))] == pytest.approx([0.3, final])


@pytest.mark.parametrize(
    "settings, weight", [({}, 0.5), ({"iterations": 10}, 1), ({"kl_weight": 3}, 3)]
)
def test_groupings_kl_weight(settings, weight):
    chosen = {"routing": "dynamic", **settings}
    layers = shapes.build_grouping(shape_splits(32), chosen).layers
    assert [x.kl_weight for x in layers if hasattr(x, "kl_weight")] == [weight]


def test_the_temperature_study_gives_each_run_its_schedule(tmp_path, monkeypatch):
    options = {}

    def note(splits, out, settings, **_):
        options[out.name] = routing_options(settings, 10)
        return {"validation_ami": 0.5}

    monkeypatch.setattr("keras_caps.experiments.shapes.study.run_grouping", note)
    ShapesStudy({}, tmp_path, {"iterations": None}).temperatures([0.3], [0.1], [2])
    falling = options.pop("agglomerative-annealed-0.1-seed0")["temperature"]
    assert [float(falling(0)), float(falling(10))] == pytest.approx([1, 0.1])
    assert options == {
        "agglomerative-fixed-0.3-seed0": {"temperature": 0.3},
        "agglomerative-cooled-0.1-seed0": {"temperature": 0.1, "cooling": 10},
        "dynamic-fixed-2-seed0": {"kl_weight": 2},
    }


@pytest.mark.integration
def test_an_interrupted_grouping_run_ends_as_an_uninterrupted_one(
    tmp_path, monkeypatch
):
    splits = shape_splits()
    whole = experiments.train_grouping(splits, tmp_path / "whole", **QUICK)
    assert whole["history"][1]["loss"] < whole["history"][0]["loss"]

    def interrupt(*_):
        raise KeyboardInterrupt

    # Other true groups in training must change nothing, since they are never read.
    splits["train"] = splits["train"][0], 0 * splits["train"][1]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training, "_log", interrupt)
        experiments.train_grouping(splits, tmp_path / "cut", **QUICK)
    resumed = experiments.train_grouping(splits, tmp_path / "cut", **QUICK)
    assert resumed["history"][1]["loss"] == pytest.approx(whole["history"][1]["loss"])

    model = keras.saving.load_model(tmp_path / "cut" / "model.keras")
    stored = json.loads((tmp_path / "cut" / "metrics.json").read_text())
    assert shapes.evaluate(model, *splits["test"])[1].mean() == stored["test_ami"]
    assert (tmp_path / "cut" / "groups.png").stat().st_size


@pytest.mark.usefixtures("untraced")
@pytest.mark.integration
def test_the_shapes_study_repeats_no_finished_run(tmp_path, monkeypatch):
    study = ShapesStudy(shape_splits(32), tmp_path, {"epochs": 1})
    table = study.table([1], ["dynamic"])
    assert list(table.method) == ["dynamic", "connected components", "k-means"]
    assert len(study.temperatures([], [], [0.1])) == 1
    assert (tmp_path / "temperatures.png").exists()
    monkeypatch.delattr(shapes, "fit_grouping")
    assert study.table([1], ["dynamic"]).equals(table)


@pytest.mark.parametrize(
    "network, side",
    [("small", 12), ("plain", 12), ("capsnet", 18), ("matrix", 14)],
)
@pytest.mark.integration
def test_each_classifier_trains_and_reloads(network, side, tmp_path):
    splits = bar_splits(side)
    options = {} if network == "plain" else {"iterations": 1}
    metrics = experiments.train_image_classifier(
        splits,
        tmp_path,
        network=network,
        capsule_types=2,
        epochs=3,
        batch_size=4,
        **options,
    )
    assert metrics["test_accuracy"] > 0.9
    images, labels = splits["test"]
    scores = keras.saving.load_model(tmp_path / "model.keras")(images)
    assert np.mean(np.argmax(scores, axis=1) == labels) == metrics["test_accuracy"]
    assert (tmp_path / "decoder.keras").exists() == (network == "capsnet")


@pytest.mark.usefixtures("untraced")
def test_self_routing_trains_on_the_logarithm_of_its_activation(tmp_path):
    splits = bar_splits()
    options = {"routing": "self", "epochs": 1, "learning_rate": 1e-9}
    (row,) = experiments.train_image_classifier(splits, tmp_path, **options)["history"]
    # Untrained, it gives each of the three classes a third.
    assert [row["loss"], row["val_loss"]] == pytest.approx([np.log(3)] * 2, rel=1e-4)


@pytest.mark.parametrize("shift", [-1, 1.5, 12])
def test_a_senseless_shift_is_explained(shift, tmp_path):
    with pytest.raises(InputError, match="Received: shift="):
        experiments.train_image_classifier(bar_splits(), tmp_path, shift=shift)


def test_images_too_small_for_the_network_are_explained(tmp_path):
    with pytest.raises(InputError, match=r"capsnet network for images of shape \(12,"):
        experiments.train_image_classifier(bar_splits(), tmp_path, network="capsnet")


@pytest.mark.parametrize("name", ["table.csv", "temperatures.csv", "temperatures.png"])
def test_the_shapes_study_replaces_no_file_of_the_users(name, tmp_path):
    (tmp_path / name).write_text("mine")
    study = ShapesStudy({}, tmp_path, {}, overwrite=True)
    with pytest.raises(experiments.InputError, match=f"{name} was not written"):
        study.table([], []) if name == "table.csv" else study.temperatures([], [], [])
    assert (tmp_path / name).read_text() == "mine"
