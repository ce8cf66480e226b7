"""Turns LLVM's text into code for this processor, and keeps it on disk."""

import contextlib
import ctypes
import hashlib
import os
import stat
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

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

# Whoever compiles or sets up anything native holds this, and a fork waits for it.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


def once(function: Callable) -> Callable:
    """As `functools.cache`, but no two threads ever compute the same result."""
    results: dict[tuple, Any] = {}

    def cached(*arguments: Any) -> Any:
        if arguments not in results:
            with lock:
                if arguments not in results:
                    results[arguments] = function(*arguments)
        return results[arguments]

    return cached


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("KERAS_CAPS_CACHE") or Path(home, "keras_caps"))


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user can write to it. The cache holds code that is run."""
    if not hasattr(os, "geteuid"):  # Windows has no such bits.
        return True
    others_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid == os.geteuid() and not others_write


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

    def checksum(code: bytes) -> bytes:
        return hashlib.sha256(path.name.encode() + code).digest()

    with contextlib.suppress(OSError), path.open("rb") as file:
        if _is_private(path.parent.stat()) and _is_private(os.fstat(file.fileno())):
            stored = file.read()
            # Running a damaged file would crash the process.
            if stored[:32] == checksum(stored[32:]):
                return stored[32:]
    code = _object_code(source)
    with contextlib.suppress(OSError):  # With no cache, each process compiles.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(path.parent.stat()):
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                partial = Path(folder, path.name)
                partial.touch(mode=0o600)
                partial.write_bytes(checksum(code) + code)
                partial.replace(path)
    return code


def load(source: str, *names: str) -> list[int]:
    """The addresses of these functions of `source`, valid until the process ends."""
    with lock:
        llvm.check_jit_execution()
        code = _cached_object_code(source)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        addresses = [engine.get_function_address(name) for name in names]
        # The code is never freed, since a thread may run it while Python shuts down.
        engine.detach()
        return addresses


def provide(name: str, address: int) -> None:
    """Lets code that is loaded later use `ir.symbol(name)` and `ir.call(name)`."""
    llvm.add_symbol(name, address)


def provide_from(library: ctypes.CDLL, *names: str) -> None:
    for name in names:
        provide(name, ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0)


def export(source: str, *names: str) -> list[int]:
    """Loads these functions, and provides each under its own name."""
    addresses = load(source, *names)
    for name, address in zip(names, addresses, strict=True):
        provide(name, address)
    return addresses


def from_python(address: int, count: int) -> Callable[..., int]:
    """A function of `count` integers, which runs without Python's lock."""
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + count))(address)


def _python_api(name: str, *arguments: int) -> int:
    address = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
    return from_python(address or 0, len(arguments))(*arguments)


def shared_words(name: str, count: int) -> Any:
    """Zeroed words that start on a cache line, for Python and `ir.symbol(name)`."""
    address = _python_api("PyMem_RawCalloc", count + 8, 8)
    address += -address % 64
    provide(name, address)
    return (ctypes.c_int64 * count).from_address(address)


def new_lock(held: bool) -> int:
    """One of Python's own locks, which work on every system and without Python."""
    provide_from(ctypes.pythonapi, "PyThread_acquire_lock", "PyThread_release_lock")
    address = _python_api("PyThread_allocate_lock")
    if held:
        _python_api("PyThread_acquire_lock", address, 1)
    return address
