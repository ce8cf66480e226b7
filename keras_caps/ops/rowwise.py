"""Runs a small formula on each row, as one kernel where a kernel can run."""

from keras_caps import backend
from keras_caps.backend import Function, Tensors
from keras_caps.ops import select, terms


def rowwise(function: Function, tensors: Tensors, options: select.Options) -> Tensors:
    """`function(*tensors)`, for a function that is written with `ops.terms`.

    It is called once, on the tensors or on terms. Only the tensors' first size, which
    they share with the results, may be unknown.
    """
    if not select.allows_kernel(options, tensors):
        return tuple(function(*tensors))
    formula, shared = terms.record(function, [x.shape[1:] for x in tensors])
    # A framework may be transforming the weights alone, as forward mode can.
    if shared and not select.allows_kernel(options, shared):
        return formula(*tensors, *shared)
    from keras_caps.ops.fused.rowwise import Backward, Forward

    kernel = backend.fused(Forward(formula), Backward(formula), formula)
    return tuple(kernel(*tensors, *shared))
