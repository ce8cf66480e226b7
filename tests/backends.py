"""Gradients and arrays on whichever backend the tests run."""

import keras
import numpy as np

BACKEND = keras.backend.backend()


def arrays(tensors):
    def array(x):
        if keras.backend.standardize_dtype(x.dtype) == "bfloat16":
            x = keras.ops.cast(x, "float32")
        return np.asarray(keras.ops.convert_to_numpy(x), np.float64)

    return [array(x) for x in keras.tree.flatten(tensors)]


def outputs_and_gradients(function, inputs, cotangents):
    """`function(*inputs)`, and the gradients of its dot product with `cotangents`."""
    inputs = [keras.ops.convert_to_tensor(x, "float32") for x in inputs]

    def score(*inputs):
        outputs = keras.tree.flatten(function(*inputs))
        terms = zip(outputs, cotangents, strict=True)
        return sum(
            keras.ops.sum(y * keras.ops.array(c, y.dtype)) for y, c in terms
        ), outputs

    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(inputs)
            total, outputs = score(*inputs)
        gradients = tape.gradient(total, inputs, unconnected_gradients="zero")
        gradients = [tf.convert_to_tensor(g) for g in gradients]
    elif BACKEND == "jax":
        import jax

        numbers = tuple(range(len(inputs)))
        gradients, outputs = jax.jit(jax.grad(score, numbers, has_aux=True))(*inputs)
    else:
        import torch

        total, outputs = score(*(x.requires_grad_() for x in inputs))
        gradients = torch.autograd.grad(total, inputs, materialize_grads=True)
    return arrays(outputs), arrays(gradients)


def gradient(function, x):
    """The gradient of the sum of `function(x)`, which can be differentiated again."""
    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, x)
    if BACKEND == "jax":
        import jax

        return jax.jit(jax.grad(lambda x: function(x).sum()))(x)
    import torch

    x = x.requires_grad_()
    return torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]


def assert_gradients_match(oracle, inputs, cotangents, gradients, tolerance=1e-2):
    """Compares each gradient with central differences of `oracle`, in float64.

    The directions are a random one, and the gradient's own, which tests its size.
    """
    inputs = [np.asarray(x, np.float32).astype(np.float64) for x in inputs]
    random = np.random.default_rng(0)

    def score(index, change):
        moved = [x + change if i == index else x for i, x in enumerate(inputs)]
        return sum(
            np.sum(y * c) for y, c in zip(oracle(*moved), cotangents, strict=True)
        )

    for index, gradient in enumerate(gradients):
        step = 1e-7 * (np.linalg.norm(inputs[index]) or 1.0)
        size = np.linalg.norm(gradient)
        for direction in (random.normal(size=gradient.shape), gradient):
            direction = direction / (np.linalg.norm(direction) or 1.0)
            rise = score(index, step * direction) - score(index, -step * direction)
            np.testing.assert_allclose(
                np.sum(gradient * direction),
                rise / (2 * step),
                rtol=tolerance,
                atol=tolerance * size / np.sqrt(gradient.size) + 1e-13 / step,
                err_msg=f"gradient {index}",
            )


def assert_all_close(actual, expected, tolerance=1e-4):
    for a, b in zip(arrays(actual), arrays(expected), strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(
            a, b, rtol=tolerance, atol=tolerance, equal_nan=False
        )


def assert_finite(values):
    for index, value in enumerate(arrays(values)):
        assert np.isfinite(value).all(), f"result {index} is not finite"
