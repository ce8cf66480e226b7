"""The routings beside outputs of their authors' own code, on random weights."""

import numpy as np
import pytest

import keras_caps as kc
from keras_caps.ops import select
from keras_caps.ops.routings.variational import Variational
from tests.backends import BACKEND, arrays, assert_all_close
from tests.layers import checks

# JAX compiles each eager op for each shape, and the contract covers its maths.
pytestmark = [pytest.mark.slow] * (BACKEND == "jax")


@pytest.fixture
def stored(shared):
    def case(name):
        with np.load(shared("routing-vectors.npz")) as file:
            keys = [key for key in file if key.startswith(f"{name}/")]
            return {key.partition("/")[2]: np.float32(file[key]) for key in keys}

    return case


def built(layer, case, **weights):
    """The layer with the case's kernel and these weights, and its inputs."""
    inputs = [case["pose"], case["activation"]]
    layer.build([x.shape for x in inputs])
    layer.transform_layer.kernel.assign(case["kernel"])
    for name, value in weights.items():
        getattr(layer, name).assign(value)
    return layer, inputs


def vectors(capsules):
    pose, activation = arrays(capsules)
    return pose * activation[..., None]


def test_self_attention(stored):
    case = stored("self_attention")
    layer = kc.SelfAttentionRouting(3, 6, as_published=True)
    layer, inputs = built(layer, case, coupling_bias=case["bias"].T)
    assert_all_close(vectors(layer(inputs)), case["out"])


def test_self_routing(stored):
    case = stored("self")
    own = {name: case[name] for name in ("route_kernel", "route_bias")}
    layer, inputs = built(kc.SelfRouting(3, 6, as_published=True), case, **own)
    assert_all_close(layer(inputs), [case["out_pose"], case["out_activation"]])


@pytest.mark.parametrize("path", ["reference", "portable"])
@pytest.mark.parametrize("name", ["variational", "variational_16"])
def test_variational(name, path, stored):
    case = stored(name)
    dim = case["pose"].shape[-1]
    layer = kc.VariationalRouting(
        3, dim, transform="matrix", compute_path=path, as_published=True
    )
    layer, inputs = built(layer, case)
    outputs = layer(inputs, training=True)
    assert_all_close(outputs, [case["out_pose"], case["out_activation"]])
    votes = layer.transform_layer(inputs)
    raw = select.on_votes(Variational(3), select.Options(path), *votes)
    assert_all_close(raw, [case["m"], case["z"] - case["beta_a"] + case["beta_u"]])


@pytest.mark.parametrize("path", ["reference", "portable"])
@pytest.mark.parametrize(
    "name, transform", [("inverted", "linear"), ("inverted_matrix", "matrix")]
)
def test_inverted_attention(name, transform, path, stored):
    case = stored(name)
    layer = kc.InvertedAttentionRouting(
        3,
        len(case["gamma"]),
        iterations=3,
        transform=transform,
        compute_path=path,
        as_published=True,
    )
    own = {name: case[name] for name in ("gamma", "beta", "head_bias")}
    layer, inputs = built(layer, case, head_kernel=case["head_kernel"][:, None], **own)
    capsules = layer(inputs)
    logit = kc.CapsuleActivation(logits=True)(capsules)
    assert_all_close([capsules[0], logit], [case["out_pose"], case["out_logit"]])


def assert_interests(layer, inputs, case):
    """The vectors, and the gradient of their product with the stored cotangent."""
    pose, activation = arrays(layer(inputs))
    assert_all_close(pose * activation[..., None], case["out"])
    upstream = case["cotangent"]
    cotangents = [upstream * activation[..., None], np.sum(upstream * pose, axis=-1)]
    gradients = checks.differentiate(layer, inputs, None, cotangents)[2]
    assert_all_close(gradients[0], case["grad_pose"])
    # MIND's power of 1 is a softmax of the scores, and ComiRec takes the best.
    sharpness, name = (1, "readout_p1") if layer.tie_parents else (None, "readout")
    attention = kc.LabelAwareAttention(sharpness=sharpness)
    assert_all_close(attention(layer(inputs), case["label"]), case[name])


def test_comirec(stored):
    case = stored("comirec")
    assert_interests(*built(kc.InterestRouting(3, 6, as_published=True), case), case)


@pytest.mark.parametrize("user", range(4))
def test_mind(user, stored):
    whole = stored("mind")
    case = {name: x[user : user + 1] for name, x in whole.items()}
    case["kernel"] = whole["kernel"][None, :, None]
    layer = kc.InterestRouting(
        3, 6, share_transform=True, tie_parents=True, adaptive=True, as_published=True
    )
    layer, inputs = built(layer, case)
    logits = np.resize(case["logits"][0].T, layer.first_logits.shape)
    layer.first_logits.assign(logits)
    assert_interests(layer, inputs, case)


@pytest.mark.parametrize(
    "name, make",
    [
        ("kaggle", lambda: kc.compat.kaggle.Capsule(3, 6, 5)),
        ("bojone", lambda: kc.compat.bojone.Capsule(3, 6)),
        (
            "bojone_unshared",
            lambda: kc.compat.bojone.Capsule(3, 6, share_weights=False),
        ),
    ],
)
def test_the_text_layers(name, make, stored):
    case, layer = stored(name), make()
    layer.build(case["pose"].shape)
    layer.set_weights([case["capsule_kernel"]])
    assert_all_close(layer(case["pose"]), case["out"])
