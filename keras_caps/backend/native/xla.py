"""A program as a handler of XLA's foreign function interface.

JAX and TensorFlow each have a copy of XLA, and the handler suits both. The offsets are
those of the structures in `xla/ffi/api/c_api.h`, whose layout is stable.
"""

import ctypes
import math
from collections.abc import Iterator

from keras_caps.backend.native import compiler, ir, memory
from keras_caps.backend.native.ir import Index, load, store, when
from keras_caps.backend.native.program import OUT_OF_MEMORY, Buffer, Program

# In XLA_FFI_CallFrame. The last two are the arrays of its `args` and its `rets`.
_EXTENSION, _API, _INPUTS, _OUTPUTS = 8, 16, 72, 112
# In XLA_FFI_Metadata_Extension, and then in XLA_FFI_Metadata.
_EXTENSION_TYPE, _METADATA, _MAJOR_VERSION, _MINOR_VERSION, _TRAITS = 8, 24, 24, 28, 32
_METADATA_TYPE = 1
# In XLA_FFI_Buffer.
_DATA, _DIMS = 24, 40
# In XLA_FFI_Api.
_CREATE_ERROR, _REGISTER_HANDLER = 48, 72
_INVALID_ARGUMENT, _RESOURCE_EXHAUSTED = 3, 8
_OUR_MINOR_VERSION = 3


def _buffers(array: Index, ranks: list[int]) -> Iterator[Buffer]:
    for place, rank in enumerate(ranks):
        buffer = load(array + 8 * place)
        dims = load(buffer + _DIMS)
        yield Buffer(
            load(buffer + _DATA), tuple(load(dims + 8 * i) for i in range(rank))
        )


def _fail(frame: Index, code: int, message: str) -> None:
    arguments = ir.words([28, 0, ir.text(message), code])  # XLA_FFI_Error_Create_Args
    ir.leave(ir.call(load(load(frame + _API) + _CREATE_ERROR), arguments))


@compiler.once
def handler(program: Program) -> int:
    """The address of a function that XLA can call."""
    with ir.module() as module, ir.function("handle", 1) as (frame,):
        # When a handler is registered, XLA calls it to ask for its version.
        extension = load(frame + _EXTENSION)
        with when(0, extension):
            kind = load(extension + _EXTENSION_TYPE, "i32")
            with when(ir.distance(kind, _METADATA_TYPE), 1):
                metadata = load(extension + _METADATA)
                store(metadata + _MAJOR_VERSION, 0, "i32")
                store(metadata + _MINOR_VERSION, _OUR_MINOR_VERSION, "i32")
                store(metadata + _TRAITS, 0, "i32")
                ir.leave()
        ranks = [rank for rank, _ in program.inputs]
        inputs = list(_buffers(load(frame + _INPUTS), ranks))
        shapes = [x.shape for x in inputs]
        for wrong, message in program.errors(shapes):
            with when(0, wrong):
                _fail(frame, _INVALID_ARGUMENT, message)
        ranks = [len(shape) for shape in program.output_shapes(shapes)]
        outputs = list(_buffers(load(frame + _OUTPUTS), ranks))
        for output in outputs:
            memory.prefer_huge_pages(output.address, 4 * math.prod(output.shape))
        with when(0, program.call(inputs, outputs)):
            _fail(frame, _RESOURCE_EXHAUSTED, OUT_OF_MEMORY)
    return compiler.load(module.source, "handle")[0]


def register(library: ctypes.CDLL, program: Program) -> None:
    """Registers the handler, under the program's name, with the XLA in `library`."""
    get_api = ctypes.CFUNCTYPE(ctypes.c_int64)(("XLA_FFI_GetApi", library))
    address = ctypes.c_int64.from_address(get_api() + _REGISTER_HANDLER).value
    name, platform = map(ctypes.create_string_buffer, (program.name.encode(), b"Host"))
    spans = [x for y in (name, platform) for x in (ctypes.addressof(y), len(y.value))]
    # XLA_FFI_Handler_Register_Args. Of its four stages, only the last has a handler.
    arguments = (ctypes.c_int64 * 11)(84, 0, *spans, 0, 0, 0, handler(program), 0)
    if compiler.from_python(address, 1)(ctypes.addressof(arguments)):
        raise RuntimeError("XLA refused the handler.")
