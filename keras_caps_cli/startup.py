"""Loads the backend quietly, and sets it up for the machine's devices."""

import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterator


@contextlib.contextmanager
def _held_stderr() -> Iterator[None]:
    """Holds back what native code prints, and shows it only after a failure."""
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            os.write(original, held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)


def start_backend(*, mixed_precision: bool = False) -> str:
    """Imports Keras, and returns the device that it will use, in words."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("MPLBACKEND", "Agg")
    with _held_stderr():
        import keras
        import tensorflow as tf

        from keras_caps.ops.backend import on_accelerator

        accelerated = on_accelerator()
        # XLA announces its first compilation, whatever the log level.
        tf.function(lambda x: x + x, jit_compile=True)(tf.zeros(1))
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)

    if mixed_precision:
        half = "float16" if accelerated else "bfloat16"
        keras.config.set_dtype_policy(f"mixed_{half}")
    device = "GPU" if accelerated else "CPU"
    return f"{device}, {keras.backend.backend()}, {keras.config.dtype_policy().name}"
