import keras
import numpy as np
import pytest

import keras_caps as kc
from tests.backends import BACKEND, assert_all_close
from tests.layers.cases import falling

POSES = np.float32(np.random.default_rng(0).normal(size=(8, 6, 4)))
LABELS = np.arange(8) % 3
annealed = pytest.mark.parametrize(
    "make",
    [
        lambda value, **more: kc.SpectralCapsule(3, 4, eta=value, **more),
        lambda value, **more: kc.AgglomerativeRouting(
            3, 4, iterations=2, temperature=value, **more
        ),
    ],
    ids=["eta", "temperature"],
)


def model_of(*layers, loss="sparse_categorical_crossentropy"):
    model = keras.Sequential([keras.Input((6, 4)), layers[0], kc.CapsuleActivation()])
    for layer in layers[1:]:
        model.add(layer)
    model.compile(keras.optimizers.SGD(0.0), loss)
    return model


@annealed
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.sampled("False-eta", "True-temperature")
def test_only_training_steps_count_and_the_count_is_saved(make, recompute, tmp_path):
    layer = make(falling(2.0, 8, 0.4), recompute=recompute)
    model = model_of(layer)
    model.fit(POSES, LABELS, 4, epochs=2, validation_data=(POSES, LABELS), verbose=0)
    model.predict(POSES, verbose=0)
    assert int(layer.step.numpy()) == 4

    halfway = model_of(make(1.2))
    halfway.set_weights(model.get_weights())
    model.save(tmp_path / "model.keras")
    restored = keras.saving.load_model(tmp_path / "model.keras")
    assert_all_close(restored(POSES), halfway(POSES))


@pytest.mark.parametrize(
    "scope, recomputes",
    [
        ({"mode": "full"}, True),
        ({"mode": "list_of_layers", "layer_names": ["routing"]}, True),
        ({"mode": "list_of_layers", "layer_names": ["another"]}, False),
    ],
)
def test_a_remat_scope_recomputes_and_counts_a_step_once(scope, recomputes):
    with keras.RematScope(**scope):
        layer = kc.AgglomerativeRouting(3, 4, iterations=1, name="routing")
        margin = kc.SpreadMargin()
    model_of(layer, margin).fit(POSES, LABELS, 4, verbose=0)
    assert layer.recompute == recomputes
    assert int(layer.step.numpy()) == int(margin.step.numpy()) == 2


@pytest.mark.skipif(BACKEND == "torch", reason="PyTorch does not trace")
@annealed
def test_annealing_causes_no_retracing(make):
    traces = []

    class Counted(falling):
        def __call__(self, step):
            traces.append(step)
            return super().__call__(step)

    model = model_of(make(Counted(2.0, 8, 0.4)))
    model.fit(POSES, LABELS, 4, verbose=0)
    first = len(traces)
    model.fit(POSES, LABELS, 4, epochs=3, verbose=0)
    assert len(traces) == first


def test_a_temperature_that_falls_to_zero_assigns_each_child_to_one_parent():
    layer = kc.AgglomerativeRouting(
        3, 4, temperature=falling(1.0, 1, 0.0), return_couplings=True
    )
    layer(POSES, training=True)
    assert_all_close(keras.ops.max(layer(POSES)[2], axis=1), np.ones((8, 6)))


def test_the_spread_loss_follows_its_layer_also_after_a_reload(tmp_path):
    margin = kc.SpreadMargin(falling(0.2, 4, 1.0))
    model = model_of(kc.DynamicRouting(3, 4), margin, loss=kc.losses.SpreadLoss(margin))
    scores = model(POSES)

    def assert_next_margins(model, margins):
        history = model.fit(POSES, LABELS, 8, epochs=2, verbose=0).history
        expected = [kc.losses.SpreadLoss(m)(LABELS, scores) for m in margins]
        assert_all_close(list(map(np.float32, history["loss"])), expected)

    assert_next_margins(model, [0.2, 0.4])
    model.save(tmp_path / "model.keras")
    assert_next_margins(keras.saving.load_model(tmp_path / "model.keras"), [0.6, 0.8])
    assert int(margin.step.numpy()) == 2
