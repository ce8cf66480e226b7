"""A program as a TensorFlow op, through the C interface that plug-ins use."""

import ctypes
import importlib.util
import math
from pathlib import Path

from keras_caps.backend.native import compiler, ir, memory
from keras_caps.backend.native.ir import Index, call, load, when
from keras_caps.backend.native.program import OUT_OF_MEMORY, Buffer, Program

# TensorFlow's name and number for each dtype, and its codes for errors.
_DTYPES = {"float32": ("float", 1), "int32": ("int32", 3)}
_INVALID_ARGUMENT, _RESOURCE_EXHAUSTED = 3, 8
_CALLED = (
    "TF_NewStatus TF_SetStatus TF_DeleteStatus TF_OpKernelContext_Failure TF_GetInput "
    "TF_NumDims TF_Dim TF_TensorData TF_NewTensor TF_SetOutput TF_DeleteTensor"
)


@compiler.once
def library() -> ctypes.CDLL:
    spec = importlib.util.find_spec("tensorflow")
    assert spec and spec.origin
    folder = Path(spec.origin).parent
    found = ctypes.CDLL(str(min(folder.glob("libtensorflow_framework.*"))))
    compiler.provide_from(found, *_CALLED.split())
    return found


def _api(name: str, *arguments: int | str) -> int:
    types = [
        ctypes.c_char_p if isinstance(x, str) else ctypes.c_int64 for x in arguments
    ]
    function = ctypes.CFUNCTYPE(ctypes.c_int64, *types)((name, library()))
    return function(*(x.encode() if isinstance(x, str) else x for x in arguments))


def _define_compute(program: Program) -> None:
    with ir.function("free_output", 3) as (data, _, _):
        memory.release(data)
    with ir.function("compute", 2) as (_, context):
        status = call("TF_NewStatus")
        tensors: list[Index] = []

        def finish() -> None:
            for tensor in tensors:
                call("TF_DeleteTensor", tensor)
            call("TF_DeleteStatus", status)
            ir.leave()

        def fail_if(wrong: Index, code: int, message: str) -> None:
            with when(0, wrong):
                call("TF_SetStatus", status, code, ir.text(message))
                call("TF_OpKernelContext_Failure", context, status)
                finish()

        inputs, slot = [], ir.words([0])
        for place, (rank, _) in enumerate(program.inputs):
            call("TF_GetInput", context, place, slot, status)
            tensors.append(tensor := load(slot))
            # Only the lower half of the result is defined, since it is a C `int`.
            found = call("TF_NumDims", tensor) % 2**32
            message = f"Expected input {place} of a routing kernel to have rank {rank}."
            fail_if(ir.distance(found, rank), _INVALID_ARGUMENT, message)
            shape = tuple(call("TF_Dim", tensor, axis) for axis in range(rank))
            inputs.append(Buffer(call("TF_TensorData", tensor), shape))
        shapes = [x.shape for x in inputs]
        for wrong, message in program.errors(shapes):
            fail_if(wrong, _INVALID_ARGUMENT, message)

        # The outputs are in our own memory, whose pages are reused from step to step.
        outputs = []
        for place, shape in enumerate(program.output_shapes(shapes)):
            size, dtype = 4 * math.prod(shape), _DTYPES[program.output_dtypes[place]][1]
            outputs.append(Buffer(data := memory.acquire(size), shape))
            fail_if(1 - data, _RESOURCE_EXHAUSTED, OUT_OF_MEMORY)
            layout = dtype, ir.words(shape), len(shape), data, size
            tensors.append(
                call("TF_NewTensor", *layout, ir.address_of("@free_output"), 0)
            )
            call("TF_SetOutput", context, place, tensors[-1], status)
        fail_if(program.call(inputs, outputs), _RESOURCE_EXHAUSTED, OUT_OF_MEMORY)
        finish()


def register(program: Program) -> str:
    """Registers the op and its CPU kernel, and gives the op's type."""
    name = program.name.replace("keras_caps_", "KerasCaps")
    library()
    with ir.module() as module:
        _define_compute(program)
    (compute,) = compiler.load(module.source, "compute")

    status, op = _api("TF_NewStatus"), _api("TF_NewOpDefinitionBuilder", name)
    for place, (_, dtype) in enumerate(program.inputs):
        _api("TF_OpDefinitionBuilderAddInput", op, f"x{place}: {_DTYPES[dtype][0]}")
    for place, dtype in enumerate(program.output_dtypes):
        _api("TF_OpDefinitionBuilderAddOutput", op, f"y{place}: {_DTYPES[dtype][0]}")
    _api("TF_RegisterOpDefinition", op, status)
    kernel = _api("TF_NewKernelBuilder", name, "CPU", 0, compute, 0)
    _api("TF_RegisterKernelBuilder", name, kernel, status)
    _api("TF_DeleteStatus", status)
    return name
