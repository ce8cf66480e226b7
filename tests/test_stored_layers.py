"""Models saved by a released version, which every later version must load.

`python -m tests.test_stored_layers` adds files for new cases. It replaces none.
"""

from pathlib import Path

import keras
import numpy as np
import pytest

from keras_caps import AgglomerativeRouting, models
from tests import stored_networks
from tests.backends import arrays, assert_all_close
from tests.layers.cases import CASES, packed

STORED = Path(__file__).parent / "stored" / "layers"
NETWORKS = stored_networks.FOLDER


def small_decoder_parts():
    """The layers that only the grouping network holds, at a size worth storing."""
    inputs = keras.Input((5, 5, 1))
    x = models.banded_conv.BandedConv2D(2, 4)(inputs)
    capsules = AgglomerativeRouting(2, 3)(keras.layers.Reshape((4, 2))(x))
    logits = models.stamp.Stamp(5, 3, 2)(capsules[0])
    model = keras.Model(inputs, models.occlusion.Occlusion()(logits, capsules[1]))
    return model, [np.float32(np.random.default_rng(0).random((2, 5, 5, 1)))]


MAKERS = {
    name: lambda case=case: (case.model()[0], case.inputs(2))
    for name, case in CASES.items()
} | {"grouping-parts": small_decoder_parts}


@pytest.mark.parametrize(
    "name", sorted({*MAKERS, *(p.stem for p in STORED.glob("*.npz"))})
)
def test_a_stored_model_gives_its_stored_outputs(name):
    assert_stored_outputs(keras.saving.load_model(STORED / f"{name}.keras"), name)


def assert_stored_outputs(model, name):
    with np.load(STORED / f"{name}.npz") as stored:
        inputs = [stored[key] for key in stored if key.startswith("input")]
        outputs = [stored[key] for key in stored if key.startswith("output")]
    assert_all_close(model(packed(inputs)), outputs, 3e-4)


def stored_network(name):
    """A model that today's code builds, its inputs, and the outputs of 0.2.0."""
    return *stored_networks.build(name), np.load(NETWORKS / f"{name}.npy")


over_networks = pytest.mark.parametrize(
    "name", sorted(path.stem for path in NETWORKS.glob("*.npy"))
)


@over_networks
@pytest.mark.filterwarnings("error:Skipping variable loading")
def test_a_stored_network_opens_with_its_optimiser(name):
    _, inputs, outputs = stored_network(name)
    model = keras.saving.load_model(NETWORKS / f"{name}.keras")
    assert_all_close(model(inputs), outputs, 3e-4)
    assert int(model.optimizer.iterations.numpy()) == 3


@over_networks
def test_stored_weights_give_their_outputs_in_a_model_built_today(name):
    model, inputs, outputs = stored_network(name)
    model.load_weights(NETWORKS / f"{name}.weights.h5")
    assert_all_close(model(inputs), outputs, 3e-4)


def test_a_model_that_has_run_follows_the_weights_that_it_loads(tmp_path):
    model, inputs, outputs = stored_network("histories")
    assert not np.allclose(model.predict(inputs, verbose=0), outputs, atol=0.01)
    model.save_weights(tmp_path / "new.weights.h5")
    model.load_weights(NETWORKS / "histories.weights.h5")
    assert_all_close(model.predict(inputs, verbose=0), outputs, 3e-4)

    model.save(tmp_path / "again.keras")
    assert_all_close(keras.saving.load_model(tmp_path / "again.keras")(inputs), outputs)
    with pytest.raises(ValueError, match="weights trained without it"):
        model.load_weights(tmp_path / "new.weights.h5")


@pytest.mark.parametrize(
    "name", ["spectral", "em", "dynamic", "agglomerative", "class-em", "conv2d-em"]
)
def test_weights_of_the_first_release_suit_a_model_built_today(name):
    model, _ = CASES[name].model()
    model.load_weights(STORED / f"{name}.keras")
    assert_stored_outputs(model, name)


def test_a_stored_model_may_read_a_lone_pose():
    model = keras.saving.load_model(NETWORKS / "lone-pose.keras")
    poses = np.float32([[[1, 2], [3, 4]]])
    assert_all_close(model(poses), [np.ones((1, 2)), np.float32([[1, 2, 0, 0]])])


if __name__ == "__main__":
    STORED.mkdir(parents=True, exist_ok=True)
    for name, make in MAKERS.items():
        if not (STORED / f"{name}.keras").exists():
            model, inputs = make()
            model.save(STORED / f"{name}.keras")
            outputs = arrays(model(packed(inputs)))
            np.savez(
                STORED / f"{name}.npz",
                **{f"input_{i}": x for i, x in enumerate(inputs)},
                **{f"output_{i}": np.float32(y) for i, y in enumerate(outputs)},
            )
