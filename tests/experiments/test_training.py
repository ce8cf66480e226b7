import json
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from keras_caps.experiments import InputError
from keras_caps.experiments.runs.run_folder import RunFolder
from keras_caps.experiments.runs.training import fit

X = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")
Y = X.sum(axis=1, keepdims=True)


def small_model(learning_rate=0.05, **optimizer):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(4), keras.layers.Dropout(0.3), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(keras.optimizers.Adam(learning_rate, **optimizer), "mse")
    return model


def batches(epoch):
    order = np.random.default_rng(epoch).permutation(len(X))
    return tf.data.Dataset.from_tensor_slices((X[order], Y[order])).batch(8)


def fit_to_scores(model, scores, **options):
    """Trains with scripted validation scores; gives the weights validated, too."""
    scores, seen = list(scores), []

    def validate(model):
        if scores[len(seen)] is KeyboardInterrupt:
            raise KeyboardInterrupt
        seen.append(model.get_weights()[0])
        return {"score": scores[len(seen) - 1]}

    options = {"epochs": len(scores), "mode": "min"} | options
    return fit(model, batches, validate=validate, monitor="score", **options), seen


@pytest.mark.parametrize("use_ema", [False, True])
def test_resumed_run_equals_an_uninterrupted_one(tmp_path, use_ema):
    whole, cut, resumed = (small_model(use_ema=use_ema) for _ in range(3))
    expected, _ = fit_to_scores(whole, [3, 4, 5, 1], halve_after=1)
    options = {"halve_after": 1, "epochs": 4}
    with pytest.raises(KeyboardInterrupt), RunFolder(tmp_path, {}) as folder:
        fit_to_scores(cut, [3, 4, KeyboardInterrupt], folder=folder, **options)
    with RunFolder(tmp_path, {}) as folder:
        history, _ = fit_to_scores(resumed, [5, 1], folder=folder, **options)

    assert [row["loss"] for row in history] == [row["loss"] for row in expected]
    assert [row["batches"] for row in history] == [4, 8, 12, 16]
    rates = [row["learning_rate"] for row in history]
    assert rates == pytest.approx([0.05, 0.05, 0.025, 0.0125])
    np.testing.assert_equal(resumed.get_weights(), whole.get_weights())
    assert not (tmp_path / "checkpoint.npz").exists()
    logs = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in logs.Tensors("score")] == [1, 2, 3, 4]


def test_keeps_the_best_epoch_and_stops_early():
    model, announced = small_model(), []
    history, seen = fit_to_scores(
        model,
        [1, 3, math.nan, 2, 9],
        mode="max",
        stop_after=2,
        on_best=announced.append,
    )
    assert [row["best_epoch"] for row in history] == [1, 2, 2, 2]
    assert announced == [1, 2]
    np.testing.assert_equal(model.get_weights()[0], seen[1])


def test_averaging_changes_what_is_validated_but_not_the_training():
    plain, plain_seen = fit_to_scores(small_model(), [2, 1])
    averaged, averaged_seen = fit_to_scores(small_model(use_ema=True), [2, 1])
    assert averaged[-1]["loss"] == plain[-1]["loss"]
    assert not np.allclose(averaged_seen[-1], plain_seen[-1])


def test_divergence_is_named():
    with pytest.raises(InputError, match="diverged.*lower learning rate"):
        fit_to_scores(small_model(1e30), [1, 1, 1])


def test_damaged_checkpoint_is_named(tmp_path):
    with RunFolder(tmp_path, {}) as folder:
        folder.claim("checkpoint.npz").write_text(json.dumps("junk"))
        with pytest.raises(InputError, match="checkpoint.npz is damaged"):
            fit_to_scores(small_model(), [1], folder=folder)


def test_an_epochs_batches_start_no_autotuner_to_wait_for(monkeypatch):
    model, autotuned = small_model(), []
    keras_fit = model.fit

    def note(data, **options):
        autotuned.append(data.options().autotune.enabled)
        return keras_fit(data, **options)

    monkeypatch.setattr(model, "fit", note)
    fit_to_scores(model, [2, 1])
    assert autotuned == [False, False]
