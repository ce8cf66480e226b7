"""Small formulas on each row, as a kernel and as the framework's ops."""

import numpy as np
import pytest
from scipy.special import expit

from keras_caps.backend.native import program
from keras_caps.ops import terms
from keras_caps.ops.rowwise import rowwise
from keras_caps.ops.select import Options
from tests import backends

both_paths = pytest.mark.parametrize("path", ["kernel", "portable"])


def every_operation(path, pose, size, weights, table, scale):
    def formula(pose, size):
        first, second = terms.unstack(table, size)
        x = terms.dot(pose, weights) * scale + first - terms.dot(pose, pose) / 9
        y = terms.minimum(x, 0.4) + terms.maximum(-x, size) * second
        logarithm = terms.log(terms.relu(y) + 0.5) * terms.inverse_root(size)
        spread = (1 - terms.largest(x)) / size + 2 / (3 + terms.total(y * y))
        return terms.sigmoid(logarithm) + terms.is_not_positive(x), spread

    return rowwise(formula, (pose, size), Options(path))


def by_numpy(pose, size, weights, table, scale):
    x = np.sum(pose * weights, -1) * scale + table[0] - np.sum(pose**2, -1) / 9
    y = np.minimum(x, 0.4) + np.maximum(-x, size) * table[1]
    logarithm = np.log(np.maximum(y, 0) + 0.5) / np.sqrt(size)
    largest = np.max(x, -1, keepdims=True, initial=0)
    spread = (1 - largest) / size + 2 / (3 + np.sum(y * y, -1, keepdims=True))
    return expit(logarithm) + (x <= 0), spread


@both_paths
@pytest.mark.parametrize("rows", [1, 19, 300])
def test_every_operation_matches_numpy_and_its_differences(rows, path):
    random = np.random.default_rng(0)
    shapes = (rows, 5, 7), (rows, 1), (5, 7), (2, 5), ()
    inputs = [np.array(random.normal(size=shape)) for shape in shapes]
    inputs[1] = np.exp(inputs[1])
    cotangents = [random.normal(size=x.shape) for x in by_numpy(*inputs)]
    before = program.calls()
    outputs, gradients = backends.outputs_and_gradients(
        lambda *x: every_operation(path, *x), inputs, cotangents
    )
    assert (program.calls() >= before + 2) == (path == "kernel")
    backends.assert_all_close(outputs, by_numpy(*inputs))
    backends.assert_gradients_match(by_numpy, inputs, cotangents, gradients, 1e-3)


@both_paths
def test_equal_entries_share_the_gradient_of_the_largest(path):
    def largest(x):
        return rowwise(lambda x: [terms.largest(x)], (x,), Options(path))

    rows = np.array([[2, 1, 2], [1, 3, 2]])
    _, (gradient,) = backends.outputs_and_gradients(largest, [rows], [np.ones((2, 1))])
    np.testing.assert_allclose(gradient, [[0.5, 0, 0.5], [0, 1, 0]])
