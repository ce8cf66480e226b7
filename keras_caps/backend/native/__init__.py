"""Machine code that a framework calls with no Python in between.

`ir` traces Python into LLVM's text, and `compiler` turns that into code. `program`
is the form in which a kernel is handed over, with `threads` and `memory` as its
runtime. `xla` and `tensorflow_op` register a program with a framework. Importing any
of them needs llvmlite.
"""

import functools


@functools.cache
def obstacle() -> str | None:
    """Why this process cannot run machine code of ours, or None."""
    try:
        from keras_caps.backend.native import program

        program.probe()
    except ImportError:
        return "the kernels need the package llvmlite"
    except Exception as error:  # llvmlite may be too old, or barred from running code
        return f"llvmlite cannot run code here ({error})"
    return None
