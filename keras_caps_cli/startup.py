"""Loads the backend quietly, and sets it up for the machine's devices."""

import contextlib
import functools
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any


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
    if not sys.stderr.isatty():
        os.environ.setdefault("TQDM_DISABLE", "1")  # TFDS's bars would flood a log
    with _held_stderr():
        import keras
        import tensorflow as tf

        from keras_caps.backend import on_accelerator

        accelerated = on_accelerator()
        # XLA announces its first compilation, whatever the log level.
        tf.function(lambda x: x + x, jit_compile=True)(tf.zeros(1))
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.formatwarning = _one_line

    if mixed_precision:
        half = "float16" if accelerated else "bfloat16"
        keras.config.set_dtype_policy(f"mixed_{half}")
    device = "GPU" if accelerated else "CPU"
    return f"{device}, {keras.backend.backend()}, {keras.config.dtype_policy().name}"


@contextlib.contextmanager
def on_all_devices() -> Iterator[int]:
    """Models built inside train data-parallel. Gives the number of devices."""
    import keras

    if keras.backend.backend() == "tensorflow":
        with _mirrored().scope():
            yield _mirrored().num_replicas_in_sync
    elif keras.backend.backend() == "jax":
        with keras.distribution.DataParallel().scope():
            yield len(keras.distribution.list_devices())
    else:
        raise SystemExit("error: --all-devices needs the TensorFlow or JAX backend.")


@functools.cache
def _mirrored() -> Any:
    """One a process, since a second one's collective ops would clash with its own."""
    import tensorflow as tf

    found = tf.config.list_logical_devices
    return tf.distribute.MirroredStrategy(found("GPU") or found("CPU"))


def _one_line(message: Warning | str, *_: object, **__: object) -> str:
    return f"warning: {message}\n"
