"""Every form of label, in both losses and in `SelectCapsule`."""

import keras
import numpy as np
import pandas as pd
import pytest

import keras_caps as kc
from keras_caps.losses import MarginLoss, SpreadLoss
from tests import backends
from tests.backends import BACKEND, arrays, assert_all_close

SCORES = np.float32([[0.7, 0.3, 0.2], [0.4, 0.6, 0.8]])
SELECT = kc.SelectCapsule()
# These take seconds to trace or compile, there.
slow_on = {
    name: pytest.mark.slow if name == BACKEND else lambda test: test
    for name in ("jax", "torch")
}


def selected(labels, scores):
    poses = keras.ops.ones((*scores.shape, 1))
    return SELECT((poses, scores), labels=labels, training=True)


READERS = {
    "margin": MarginLoss(reduction=None),
    "spread": SpreadLoss(0.5, multi_label=True, reduction=None),
    "select": selected,
}
every_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)
# The second example's label is at fault. The first number is that of the classes.
MEANINGLESS = [
    (3, [0, 3]),
    (3, [[0], [3]]),
    (3, [0, 1.5]),
    (3, [0, np.nan]),
    (3, [0, np.inf]),
    (3, [0, -np.inf]),
    (3, [[1, 0, 0], [0, 255, 0]]),
    (3, [[1, 0, 0], [0, np.nan, 1]]),
    (1, [1, 2]),
]


def compiled(function):
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.function(function, jit_compile=True)
    if BACKEND == "jax":
        import jax

        return jax.jit(function)
    import torch

    return torch.compile(function, backend="eager")


@every_reader
def test_the_forms_of_a_label_agree(read):
    one_hot = np.float32([[0, 1, 0], [1, 0, 0]])
    forms = [
        *(np.array([1, 0], dtype) for dtype in ("int64", "uint8", "float64", "bool")),
        np.array([[1], [0]]),
        [1, 0],
        pd.Series([1, 0]),
        one_hot.tolist(),
        one_hot.astype(bool),
    ]
    for labels in forms:
        assert_all_close(read(labels, SCORES), read(one_hot, SCORES))


@pytest.mark.parametrize("shape", [(4,), (4, 1)])
def test_one_capsule_is_present_for_1_and_absent_for_0(shape):
    labels = np.reshape([1, 0, 1, -1], shape)
    scores = np.float32([[0.9], [0.9], [0.1], [0.5]])
    expected = {
        "margin": [0, 0.5 * 0.8**2, 0.8**2, 0],
        "spread": [0, 0.65**2, 0.65**2 / 2, 0],
        "select": [[0.9], [0], [0.1], [0]],
    }
    for name, read in READERS.items():
        assert_all_close(read(labels, scores), np.float32(expected[name]))


@slow_on["jax"]
def test_one_capsule_learns_flat_labels():
    keras.utils.set_random_seed(0)
    x = np.float32(np.random.default_rng(0).normal(size=(64, 2)))
    model = keras.Sequential(
        [keras.Input((2,)), kc.PrimaryCapsule(1, 4), kc.CapsuleActivation()]
    )
    model.compile(keras.optimizers.Adam(0.1), MarginLoss())
    model.fit(x, np.int32(x[:, 0] > 0), epochs=15, verbose=0)
    assert np.mean((arrays(model(x))[0][:, 0] > 0.5) == (x[:, 0] > 0)) > 0.9


def test_the_spread_loss_refuses_one_class_with_nothing_to_compare():
    with pytest.raises(ValueError, match="multi_label=True"):
        SpreadLoss()(np.array([1, 0]), SCORES[:, :1])


def test_unknown_labels_select_nothing_and_smoothed_ones_weigh():
    labels = np.float32([[1, -1, 0.5], [-1, -1, -1]])
    assert_all_close(selected(labels, SCORES), np.float32([[0.7, 0, 0.1], [0, 0, 0]]))


@every_reader
@pytest.mark.parametrize("classes, labels", MEANINGLESS)
def test_a_meaningless_label_is_named(read, classes, labels):
    wrong = np.max(labels[1])
    with pytest.raises(ValueError, match=f"expects labels.*a label of {wrong:g}"):
        read(np.float32(labels), SCORES[:, :classes])


@slow_on["torch"]
@every_reader
def test_a_meaningless_label_gives_nan_when_compiled(read):
    read(np.zeros(2), SCORES)  # A layer cannot be built while PyTorch compiles.
    run = compiled(read)
    for classes, labels in MEANINGLESS:
        given = np.float32(labels), SCORES[:, :classes].copy()
        try:
            good, bad = arrays(run(*map(keras.ops.convert_to_tensor, given)))[0]
        except ValueError as error:
            # PyTorch runs what it cannot trace as it is.
            assert BACKEND == "torch" and "expects labels" in str(error)
        else:
            assert np.isfinite(good).all() and np.isnan(bad).any()


@pytest.mark.parametrize("in_layer", [False, True])
def test_fit_does_not_pass_over_a_class_that_is_not_there(in_layer):
    x, label = keras.Input((2,)), keras.Input((), dtype="int32")
    capsules = kc.PrimaryCapsule(3, 4)(x)
    scores = kc.CapsuleActivation()(capsules)
    kept = kc.SelectCapsule()(capsules, labels=label)
    model = keras.Model([x, label], kept if in_layer else scores + 0 * kept[:, :1])
    model.compile("sgd", "mse" if in_layer else MarginLoss())

    def loss(labels):
        given = np.int32(labels if in_layer else [0, 0])
        targets = np.zeros((2, 12)) if in_layer else np.int32(labels)
        return model.fit([SCORES[:, :2], given], targets, verbose=0).history["loss"][0]

    assert np.isfinite(loss([0, 2]))
    if model.jit_compile:
        assert np.isnan(loss([1, 3]))
    else:
        with pytest.raises(Exception, match="class numbers from 0 to 2"):
            loss([1, 3])


@pytest.mark.skipif(BACKEND != "tensorflow", reason="only it traces unknown sizes")
@pytest.mark.parametrize("classes", [3, None])
def test_labels_of_unknown_width_are_read_by_their_width_at_run_time(classes):
    import tensorflow as tf

    loss = READERS["margin"]
    specs = [tf.TensorSpec((None, None)), tf.TensorSpec((None, classes))]
    traced = tf.function(lambda y, a: loss(y, a), input_signature=specs)
    for labels in np.float32([[1], [0]]), np.float32([[0, 1, 0], [1, 0, 0]]):
        assert_all_close(traced(labels, SCORES), loss(labels, SCORES))


def test_class_numbers_are_not_rounded_by_half_precision():
    scores = np.float32(np.eye(300)[[257]])
    with pytest.raises(ValueError, match="bfloat16 for 300 classes"):
        MarginLoss(dtype="bfloat16")(np.array([257]), scores)
    layer = kc.SelectCapsule(dtype="mixed_bfloat16")
    kept = layer((np.ones((1, 300, 1)), scores), labels=np.array([257]), training=True)
    assert_all_close(kept, scores)


@every_reader
def test_an_empty_batch_gives_an_empty_result(read):
    for labels in np.zeros(0), np.zeros((0, 3)):
        assert read(labels, SCORES[:0]).shape[0] == 0


@slow_on["torch"]
@pytest.mark.parametrize("loss", [MarginLoss, SpreadLoss])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_score_that_is_not_finite_makes_the_loss_nan(loss, value):
    scores = np.tile(np.float32([value, 0.5, 0.5]), (3, 1))
    loss = loss(reduction=None)
    for run in loss, compiled(loss):
        given = map(keras.ops.convert_to_tensor, (np.float32([0, 1, -1]), scores))
        assert np.isnan(arrays(run(*given))[0]).all()


@pytest.mark.parametrize("name", ["margin", "spread"])
def test_saturated_scores_have_finite_gradients(name):
    scores = np.float32([[0, 0, 0], [1, 1, 1], [0.9, 0.1, 0.1]])
    backends.assert_finite(
        backends.outputs_and_gradients(
            lambda a: READERS[name](np.array([0, -1, 0]), a), [scores], [np.ones(3)]
        )
    )


def test_capsules_in_place_of_scores_are_explained():
    capsules = np.ones((2, 3, 4), "float32"), SCORES
    with pytest.raises(ValueError, match="CapsuleActivation"):
        MarginLoss()(np.array([0, 1]), capsules)
    with pytest.raises(ValueError, match="CapsuleActivation"):
        kc.SpreadMargin()(capsules)


def test_a_margin_that_is_in_no_model_is_explained():
    with pytest.raises(ValueError, match="the model's last layer"):
        SpreadLoss(kc.SpreadMargin())(np.array([0, 1]), SCORES)
