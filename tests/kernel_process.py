"""Runs kernels in a fresh process, in the circumstances that its arguments name.

It prints a digest of the results, how many kernels it compiled, and its threads.
"""

import hashlib
import json
import multiprocessing
import sys
import threading

import numpy as np

if "no-llvmlite" in sys.argv:
    sys.modules["llvmlite"] = None
else:
    from llvmlite import binding as llvm

    # A processor with narrower vectors.
    for word, absent in ("avx2", "avx512"), ("sse", ("avx", "fma", "f16c", "v")):
        if word in sys.argv:
            features = llvm.get_host_cpu_features()
            features.update({x: False for x in features if x.startswith(absent)})
            llvm.get_host_cpu_features = lambda features=features: features

import keras

import keras_caps as kc
from tests.layers import checks
from tests.layers.cases import Case, capsules, of

if "one-thread" in sys.argv and keras.backend.backend() == "tensorflow":
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)

CASE = Case(of(kc.SpectralCapsule, 5, 9, transform="linear"), capsules(60, 7), None)


def digest(arrays):
    return hashlib.sha256(b"".join(x.tobytes() for x in arrays)).hexdigest()


def main():
    report, compiled = {}, []
    if "no-llvmlite" not in sys.argv:
        from keras_caps.ops.fused import compiler, launch

        launch._WORTH_A_THREAD = 1
        original = compiler._object_code
        compiler._object_code = lambda source: compiled.append(1) or original(source)

    _, layer = CASE.model()
    outputs, _, gradients = checks.differentiate(layer, CASE.inputs(40))
    report["digest"], report["path"] = digest(outputs + gradients), layer.path_taken
    report["compiled"], report["threads"] = len(compiled), threading.active_count()

    if "fork" in sys.argv:
        # TensorFlow itself does not survive a fork, so the child calls only a kernel.
        from keras_caps.ops.algorithm import Wiring
        from keras_caps.ops.fused.call import Fused
        from keras_caps.ops.routings.spectral import Spectral

        host = Fused(Spectral("auto").kernels(), Wiring(), False, False)
        votes = np.float32(np.random.default_rng(0).normal(size=(40, 3, 9, 4)))
        inputs = votes, np.ones((40, 9), "float32")
        with multiprocessing.get_context("fork").Pool(1) as pool:
            forked = pool.apply_async(host.forward, inputs).get(120)
        assert digest(forked[:2]) == digest(host.forward(*inputs)[:2])

    if "avx2" in sys.argv or "sse" in sys.argv:
        from tests.layers import test_paths

        report["width"] = compiler.WIDTH
        for words in [
            ("spectral", "dense", "residual"),
            ("em", "conv1d", "matrix"),
            ("agglomerative", "shared", "linear"),
            ("self", "conv1d", "linear"),
            ("variational", "dense", "linear"),
        ]:
            test_paths.assert_paths_agree(
                *test_paths.random_case(*words, 0), ["kernel"]
            )
    print(json.dumps(report))


if __name__ == "__main__":
    main()
