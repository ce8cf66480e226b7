"""Turns LLVM's text into a function for this processor, and keeps it on disk."""

import contextlib
import ctypes
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import llvmlite
from llvmlite import binding as llvm

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

_CPU = llvm.get_host_cpu_name()
_FEATURES = llvm.get_host_cpu_features()
IS_X86 = llvm.get_process_triple().startswith("x86_64")
# The floats in a vector register, and the number of those registers.
WIDTH = 16 if _FEATURES.get("avx512f") else 8 if _FEATURES.get("avx") else 4
REGISTERS = 16 if IS_X86 and WIDTH < 16 else 32

# The first task, the one past the last, the arguments, and the thread's scratch memory.
_SIGNATURE = ctypes.CFUNCTYPE(
    None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p
)


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("KERAS_CAPS_CACHE") or Path(home, "keras_caps"))


def _machine() -> llvm.TargetMachine:
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(_CPU, _FEATURES.flatten(), opt=2, jit=True)


def _object_code(source: str) -> bytes:
    machine, module = _machine(), llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The source is already in vectors and unrolled, so little is left to optimise.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_new_gvn_pass()
    options = llvm.create_pipeline_tuning_options()
    passes.run(module, llvm.create_pass_builder(machine, options))
    return bytes(machine.emit_object(module))


def _cached_object_code(source: str) -> bytes:
    key = "\n".join([llvmlite.__version__, _CPU, _FEATURES.flatten(), source])
    path = cache_folder() / hashlib.sha256(key.encode()).hexdigest()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        # Running a damaged file would crash the process.
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    code = _object_code(source)
    with contextlib.suppress(OSError):  # With no cache, each process compiles.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            partial = Path(folder, path.name)
            partial.write_bytes(hashlib.sha256(code).digest() + code)
            partial.replace(path)
    return code


def load(source: str) -> Callable[[int, int, int, int], None]:
    """The function `kernel` of `source`. It runs without Python's lock."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(_cached_object_code(source)))
    engine.finalize_object()
    function = _SIGNATURE(engine.get_function_address("kernel"))
    function.__dict__["engine"] = engine  # It owns the code.
    return function
