"""The one place that picks an algorithm's path, and runs it."""

import dataclasses
import math
import os
from typing import NamedTuple

import keras
from keras import ops

from keras_caps import backend
from keras_caps.backend import Function, Tensor, Tensors
from keras_caps.ops import checks
from keras_caps.ops.algorithm import Algorithm, Children, Wiring
from keras_caps.ops.axes import from_rows, to_rows
from keras_caps.ops.geometry import Geometry, Grid, Window
from keras_caps.ops.plan import ACCELERATOR_BLOCK, MOST_BLOCKS_HELD, Plan, known
from keras_caps.ops.transforms import Linear
from keras_caps.ops.vectors import widen

PATHS = ("auto", "kernel", "portable", "reference")
# What `compute_path="auto"` stands for in this process and those that it starts.
PATH_VARIABLE = "KERAS_CAPS_PATH"
LARGEST_KERNEL_DIM = 64
# With fewer votes than this, the seconds that compiling takes are not won back.
SMALLEST_COMPILED = 100_000
# Up to this many examples, putting the batch last costs more than it saves.
FEW_EXAMPLES = 2
# From this many multiplications, compiling pays for one or two examples.
LARGE_FOR_FEW = 500_000


class Options(NamedTuple):
    """What the caller asks for. `Routing` describes `jit_compile` and `recompute`."""

    path: str
    couplings: bool = False
    objective: bool = False
    jit_compile: bool | str = False
    recompute: bool = False
    training: bool = False


class _Shape(NamedTuple):
    """The sizes of the votes. A size that is not a plain integer is unknown."""

    batch: object
    windows: tuple
    parents: object
    children: tuple
    dim: object
    child_dim: int | None = None  # None if the votes are given

    @property
    def size(self) -> int:
        sizes = self.batch, *self.windows, self.parents, *self.children, self.dim
        return math.prod([known(size) for size in sizes])

    @property
    def is_few(self) -> bool:
        return known(self.batch) <= FEW_EXAMPLES

    @property
    def is_large(self) -> bool:
        if self.is_few:
            return self.size * (self.child_dim or 1) >= LARGE_FOR_FEW
        return self.size >= SMALLEST_COMPILED


def _shape(wiring: Wiring, tensors: Tensors) -> _Shape:
    if wiring.transform is None:
        batch, *windows, parents, children, dim = tensors[0].shape
        return _Shape(batch, tuple(windows), parents, (children,), dim)
    batch, *grid, types, child_dim = tensors[0].shape
    parents, dim = wiring.transform.vote_shape([x.shape for x in tensors[2:]])
    if not isinstance(wiring.geometry, Window):
        return _Shape(batch, (), parents, (*grid, types), dim, child_dim)
    windows, children = (
        wiring.geometry.output_grid(grid),
        wiring.geometry.transforms(types),
    )
    return _Shape(batch, windows, parents, (children,), dim, child_dim)


def wanted(path: str) -> str:
    if checks.one_of("compute_path", path, PATHS) != "auto":
        return path
    return checks.one_of(PATH_VARIABLE, os.environ.get(PATH_VARIABLE) or path, PATHS)


def refuse(path: str, reason: str) -> ValueError:
    return ValueError(
        f"Expected a `compute_path`, or {PATH_VARIABLE}, that this routing can "
        f"take, but {reason}. Received: compute_path={path!r}"
    )


def _kernel_obstacle(
    algorithm: Algorithm, shape: _Shape, tensors: Tensors, options: Options
) -> str | None:
    if options.jit_compile is True:
        return "`jit_compile=True` asks for the compiled portable path"
    if options.objective:
        return "only the portable path gives the objective"
    if keras.backend.standardize_dtype(tensors[0].dtype) != "float32":
        return "the kernels compute in float32"
    if not all(isinstance(size, int) for size in (shape.parents, shape.dim)):
        return "the number or the size of the parents is unknown"
    if known(shape.dim) > LARGEST_KERNEL_DIM:
        return f"the kernels take capsules of up to {LARGEST_KERNEL_DIM} numbers"
    if shape.windows and shape.child_dim is None:
        return "in a convolution the kernels need a built-in transform"
    if reason := backend.kernel_obstacle(tensors):
        return reason
    if not (algorithm.kernels and algorithm.kernels()):
        return f"{algorithm} has no kernel"
    if algorithm.needs == "children" and shape.child_dim is None:
        return "its kernel needs a built-in transform"
    return None


def allows_kernel(options: Options, tensors: Tensors) -> bool:
    """Whether a step around the routing may run as a kernel, for these tensors."""
    return (
        wanted(options.path) in ("auto", "kernel")
        and options.jit_compile is not True
        # `torch.compile` fuses such steps itself, and cannot trace their recording.
        and not backend.compiler_reads_python()
        and keras.backend.standardize_dtype(tensors[0].dtype) == "float32"
        and all(0 not in tuple(x.shape) for x in tensors)
        and not backend.on_accelerator(tensors[0])
        and backend.kernel_obstacle(tensors) is None
    )


def _portable_is_faster(algorithm: Algorithm, shape: _Shape, tensors: Tensors) -> bool:
    if backend.on_accelerator(tensors[0]):
        return True
    children = math.prod([known(size) for size in shape.children])
    return bool(
        shape.child_dim and algorithm.kernel_is_slower(children, known(shape.dim))
    )


def choose(
    algorithm: Algorithm, shape: _Shape, tensors: Tensors, options: Options
) -> str:
    path = wanted(options.path)
    if path == "kernel" or (
        path == "auto" and not _portable_is_faster(algorithm, shape, tensors)
    ):
        reason = _kernel_obstacle(algorithm, shape, tensors, options)
        if reason is None:
            return "kernel"
        if path == "kernel":
            raise refuse(path, reason)
    if path == "reference" and options.objective:
        raise refuse(path, "only the portable path gives the objective")
    fits = algorithm.portable and (shape.child_dim or algorithm.needs != "children")
    return "portable" if fits and path != "reference" else "reference"


@dataclasses.dataclass(frozen=True)
class _Formulas:
    """Calls the algorithm's `reference` or `batch_first`, as `method` says."""

    algorithm: Algorithm
    method: str
    wiring: Wiring
    count: int  # of the children's tensors
    couplings: bool

    def __call__(self, *tensors: Tensor) -> Tensors:
        children = Children(self.wiring, *tensors[: self.count])
        results = getattr(self.algorithm, self.method)(children, *tensors[self.count :])
        return tuple(results)[: 2 + self.couplings]


def _portable(
    algorithm: Algorithm,
    wiring: Wiring,
    tensors: Tensors,
    options: Options,
    for_export: bool,
) -> Function:
    """The portable path's best form. That for an export is the same on every device."""
    geometry, transform, shape = (
        wiring.geometry,
        wiring.transform,
        _shape(wiring, tensors),
    )
    has_one_transform = (
        transform is not None
        and tensors[2].shape[0] == 1
        and not isinstance(geometry, Window)
        and not (isinstance(geometry, Grid) and geometry.entries)
    )
    on_accelerator = not for_export and backend.on_accelerator(tensors[0])
    extras = options.couplings, options.objective, on_accelerator
    # On a GPU, folding takes more launches than making a block of votes does.
    folds = (
        has_one_transform
        and type(transform) is Linear
        and algorithm.needs != "votes"
        and (not on_accelerator or shape.size > ACCELERATOR_BLOCK)
    )
    if folds:
        return Plan(algorithm, wiring, "shared", *extras)
    is_held_whole = shape.size <= MOST_BLOCKS_HELD * ACCELERATOR_BLOCK
    keeps_batch_first = (
        for_export  # Converters take no loops.
        or shape.is_few
        or (has_one_transform and algorithm.needs == "children")
        or (on_accelerator and is_held_whole and not algorithm.suits_accelerators)
    )
    if keeps_batch_first and not options.objective:
        count = len(tensors)
        return _Formulas(algorithm, "batch_first", wiring, count, options.couplings)
    # With one transform for all children, the votes are one large product.
    is_whole = keeps_batch_first or has_one_transform or transform is None
    return Plan(algorithm, wiring, "whole" if is_whole else "by_child", *extras)


@dataclasses.dataclass(frozen=True)
class _Recomputed:
    function: Function

    def __call__(self, *tensors: Tensor) -> Tensors:
        return backend.recomputed(self.function)(*tensors)


def _in_framework(
    fast: Function,
    plain: Function,
    shape: _Shape,
    compiles_well: bool,
    options: Options,
) -> Function:
    large, compile_it = shape.is_large, options.jit_compile is True
    if options.jit_compile == "auto":
        # Only a TensorFlow graph gains: JAX compiles the whole step anyway, and eager
        # calls are too few. XLA compiles for each shape, so lengths must be fixed.
        fixed = None not in (*shape.windows, *shape.children)
        compile_it = compiles_well and large and fixed and backend.in_graph()
    if options.recompute:
        fast = _Recomputed(fast)
    if backend.in_graph() and not options.training:
        # This may be an export, and converters take neither XLA calls nor loops.
        # An accelerator's products may differ too, and must stay out of the file.
        differs = large or compile_it or backend.on_accelerator()
        return backend.swapped(fast, plain, compile_it) if differs else plain
    return backend.compiled(fast) if compile_it else fast


def run(
    algorithm: Algorithm, options: Options, children: Children, *settings: Tensor
) -> tuple[Tensors, str]:
    """The results, with the batch and any windows as one axis, and the path taken."""
    wiring, tensors = children._wiring, children._tensors
    if tensors[0].shape[0] == 0:
        # Not every framework can reduce an empty tensor, so one example is routed.
        padded = list(tensors)
        for i in range(2 if wiring.transform else len(tensors)):
            padded[i] = ops.pad(
                tensors[i], [(0, 1)] + [(0, 0)] * (len(tensors[i].shape) - 1)
            )
        results, path = run(algorithm, options, Children(wiring, *padded), *settings)
        return tuple(x[:0] for x in results), path

    if backend.in_graph() and backend.quantises_activations():
        raise ValueError(
            "Routing gives wrong scores on activations of eight bits, since it divides "
            "by small lengths and sharpens their errors. Export without "
            "`representative_dataset`, to quantise the weights alone."
        )
    shape = _shape(wiring, tensors)
    path = choose(algorithm, shape, (*tensors, *settings), options)
    if path == "reference":
        count = len(tensors)
        fast: Function = _Formulas(algorithm, path, wiring, count, options.couplings)
        plain = fast
    else:
        tensors = tensors[: 2 + wiring.weight_count]
        fast = _portable(algorithm, wiring, tensors, options, for_export=False)
        plain = _portable(algorithm, wiring, tensors, options, for_export=True)
    if path == "kernel":
        from keras_caps.ops.fused.passes import passes

        shapes = tuple(tuple(x.shape) for x in (*tensors, *settings))
        extras = options.couplings, options.recompute
        function = backend.fused(
            *passes(algorithm.kernels(), wiring, shapes, *extras), plain
        )
    else:
        function = _in_framework(fast, plain, shape, algorithm.compiles_well, options)
    return tuple(function(*tensors, *settings)), path


def on_votes(
    algorithm: Algorithm,
    options: Options,
    votes: Tensor,
    activation: Tensor | None = None,
    *settings: Tensor,
) -> Tensors:
    """For the public ops: any leading axes and any dtype, in and out."""
    votes, dtype = widen(votes)
    checks.check_votes(votes.shape)
    *leading, _, children, _ = ops.shape(votes)
    if activation is None:
        activation = ops.ones((*leading, children), votes.dtype)
    given = Children(
        Wiring(None, Geometry()), to_rows(votes, 3), to_rows(activation, 1)
    )
    results, _ = run(algorithm, options, given, *settings)
    return tuple(ops.cast(from_rows(x, leading), dtype) for x in results)
