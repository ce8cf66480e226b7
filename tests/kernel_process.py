"""Runs kernels in a fresh process, in the circumstances that its arguments name.

It prints a digest of the results, the path, and how many modules it compiled.
"""

import contextlib
import gc
import hashlib
import json
import multiprocessing
import os
import signal
import sys
import threading

import numpy as np

if "no-llvmlite" in sys.argv:
    sys.modules["llvmlite"] = None
else:
    from llvmlite import binding as llvm

    # These words stand for a processor with narrower vectors.
    for word, absent in ("avx2", "avx512"), ("sse", ("avx", "fma", "f16c", "v")):
        if word in sys.argv:
            features = llvm.get_host_cpu_features()
            features.update({x: False for x in features if x.startswith(absent)})
            llvm.get_host_cpu_features = lambda features=features: features
    if "broken-llvmlite" in sys.argv:
        parse = llvm.parse_assembly
        llvm.parse_assembly = lambda source: parse(source.replace("ptr", "unknown"))

import keras

if "moved-names" in sys.argv:
    if keras.backend.backend() == "torch":
        import torch

        # PyTorch's own modules import this name first.
        import torch._dynamo

        del torch._C._functorch.is_legacy_batchedtensor
    sys.modules["tensorflow.python.eager"] = sys.modules["jax.interpreters"] = None

import keras_caps as kc
from tests.layers import checks
from tests.layers.cases import Case, capsules, of

CASE = Case(of(kc.SpectralCapsule, 5, 9, transform="linear"), capsules(60, 7), None)


def digest(arrays):
    return hashlib.sha256(b"".join(x.tobytes() for x in arrays)).hexdigest()


def forward_pass(votes):
    from keras_caps.backend.native import threads
    from keras_caps.ops.algorithm import Wiring
    from keras_caps.ops.fused.passes import passes
    from keras_caps.ops.routings.spectral import Spectral

    threads.use(3)
    shapes = votes.shape, votes.shape[::2]
    forward, _ = passes(Spectral("auto").kernels(), Wiring(), shapes, False, False)
    return digest(forward(votes, np.ones(shapes[1], "float32"))[:2])


def usable_after_interrupts(count):
    """How many of so many Ctrl-Cs in `fit` leave a model that still predicts."""
    layers = [keras.Input((300, 8)), kc.DynamicRouting(10, 16), kc.CapsuleActivation()]
    model, random = keras.Sequential(layers), np.random.default_rng(0)
    model.compile("adam", "mse")
    data = np.float32(random.normal(size=(640, 300, 8))), np.zeros((640, 10))
    model.fit(*data, verbose=0)
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def press(batch, logs):
        if batch == 3 and keras.backend.backend() == "jax":
            # The earlier steps are still running. The moment is not random, since Keras
            # loses any model's weights to an interrupt while it hands them to a step.
            signal.raise_signal(signal.SIGINT)
        elif batch == 3:
            # JAX's callback to the garbage collector swallows an interrupt now and
            # then, so each epoch presses again.
            pressed = [os.getpid(), signal.SIGINT]
            threading.Timer(random.uniform(0, 0.02), os.kill, pressed).start()

    pressing = keras.callbacks.LambdaCallback(on_train_batch_begin=press)
    gc.collect(), gc.freeze()  # The collector then takes next to no time.
    for done in range(count):
        with contextlib.suppress(KeyboardInterrupt):
            model.fit(*data, epochs=5, verbose=0, callbacks=[pressing])
            return done
        arrays = [*model.get_weights(), model.predict(data[0][:8], verbose=0)]
        if not all(np.isfinite(x).all() for x in arrays):
            return done
    assert model.layers[0].path_taken == os.environ.get("KERAS_CAPS_PATH", "kernel")
    return count


def main():
    report, compiled = {}, []
    if "no-llvmlite" not in sys.argv:
        from keras_caps.backend.native import compiler

        original = compiler._object_code
        compiler._object_code = lambda source: compiled.append(1) or original(source)

    _, layer = CASE.model()
    outputs, _, gradients = checks.differentiate(layer, CASE.inputs(40))
    report["digest"], report["path"] = digest(outputs + gradients), layer.path_taken
    report["compiled"] = len(compiled)

    if "interrupted" in sys.argv:
        report["usable"] = usable_after_interrupts(20)

    if "fork" in sys.argv:
        # TensorFlow itself does not survive a fork, so the child calls only a kernel.
        votes = np.float32(np.random.default_rng(0).normal(size=(400, 3, 90, 8)))
        expected = forward_pass(votes)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply_async(forward_pass, [votes]).get(120) == expected

    if "avx2" in sys.argv or "sse" in sys.argv:
        from tests.layers import test_paths

        report["width"] = compiler.WIDTH
        for words in [
            ("spectral", "dense", "residual"),
            ("em", "conv1d", "matrix"),
            ("agglomerative", "shared", "linear"),
            ("self", "conv1d", "linear"),
            ("dynamic", "dense", "linear"),
        ]:
            case, batch = test_paths.random_case(*words, 0)
            for size in 1, batch:
                test_paths.assert_paths_agree(case, size, ["kernel"])
    print(json.dumps(report))


if __name__ == "__main__":
    main()
