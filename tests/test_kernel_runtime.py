"""What the kernels ask of a machine: no compiler, no home folder, no spare thread."""

import json
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
from scipy import special

import keras_caps as kc
from keras_caps import backend
from keras_caps.ops import lanes
from keras_caps.ops.fused import compiler, functions, launch, memory


def run(cache, *words):
    finished = subprocess.run(
        [sys.executable, "-m", "tests.kernel_process", *words],
        cwd=Path(__file__).parents[1],
        # With no PATH there is no compiler to be found.
        env={**os.environ, "KERAS_CAPS_CACHE": str(cache), "PATH": ""},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr[-3000:]
    return json.loads(finished.stdout.splitlines()[-1])


def test_a_second_process_compiles_nothing_and_any_thread_count_gives_its_bits(
    tmp_path,
):
    first, second = run(tmp_path, "fork"), run(tmp_path, "one-thread")
    assert [first["path"], first["compiled"], second["compiled"]] == ["kernel", 3, 0]
    assert first["digest"] == second["digest"]
    assert first["threads"] - second["threads"] == min(backend.thread_count(), 8) - 1


def test_without_llvmlite_the_portable_path_runs(tmp_path):
    assert run(tmp_path, "no-llvmlite")["path"] == "portable"


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="turns x86 features off")
@pytest.mark.parametrize("processor, width", [("avx2", 8), ("sse", 4)])
def test_narrower_vectors_give_the_same_results(tmp_path, processor, width):
    assert run(tmp_path, processor)["width"] == width


def doubled(values):
    def body(task, given):
        given.x.write(given.x.read(3) * 2, 3)

    launch.launch(body, 1, 0, x=values)
    return values.tolist()


def test_a_cache_that_cannot_be_written_or_is_damaged_does_no_harm(
    tmp_path, monkeypatch
):
    (tmp_path / "file").touch()  # Permissions would not stop root.
    monkeypatch.setenv("KERAS_CAPS_CACHE", str(tmp_path / "file"))
    assert doubled(np.float32([1, 2, 3, 4])) == [2, 4, 6, 4]
    monkeypatch.setenv("KERAS_CAPS_CACHE", str(tmp_path / "cache"))
    doubled(np.ones(4, "float32"))
    (stored,) = compiler.cache_folder().iterdir()
    whole = stored.read_bytes()
    stored.write_bytes(whole[: len(whole) // 2])
    assert doubled(np.float32([1, 2, 3, 4])) == [2, 4, 6, 4]
    assert stored.read_bytes() == whole


def test_two_models_train_in_two_threads_as_they_do_alone(monkeypatch):
    monkeypatch.setattr(launch, "_WORTH_A_THREAD", 1)
    poses = np.float32(np.random.default_rng(0).normal(size=(240, 6, 4)))

    def make(cls):
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [keras.Input((6, 4)), cls(3, 4), kc.CapsuleActivation()]
        )
        model.compile("sgd", "mse")
        return model

    def train(model):
        model.fit(poses, np.zeros((240, 3)), 40, epochs=5, shuffle=False, verbose=0)
        return np.concatenate([np.ravel(w) for w in model.get_weights()])

    classes = kc.SpectralCapsule, kc.DynamicRouting
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(train, [make(cls) for cls in classes]))
    for cls, weights in zip(classes, together, strict=True):
        np.testing.assert_array_equal(weights, train(make(cls)))


@pytest.mark.parametrize(
    "function, expected, x",
    [
        (functions.exp, np.exp, np.linspace(-100, 80, 4096)),
        (functions.log, np.log, np.geomspace(1e-30, 1e30, 4096)),
        (functions.sigmoid, special.expit, np.linspace(-100, 100, 4096)),
        (functions.log_sigmoid, special.log_expit, np.linspace(-100, 100, 4096)),
    ],
)
def test_the_elementary_functions(function, expected, x):
    def body(task, given):
        vectors = given.x.shaped(kind="lanes")
        for i in lanes.loop(given.count):
            vectors[i] = function(vectors[i])

    x = np.float32([np.nan, *x[1:]])
    y = x.copy()
    launch.launch(body, 1, 0, x=y, count=len(x) // compiler.WIDTH)
    np.testing.assert_allclose(
        y,
        expected(np.float64(x)),
        rtol=1e-6,
        atol=1e-7 if function is functions.log else 1e-37,
    )


def test_memory_is_reused_only_once_no_view_of_it_is_left():
    memory._idle.clear()
    first = memory.empty(1000, 1000)
    address, view = first.ctypes.data, first[3:].ravel()
    del first
    second = memory.empty(1000, 1000)
    assert not np.shares_memory(second, view)
    del view
    assert memory.empty(999, 1000).ctypes.data == address
    assert address % 64 == 0


def test_a_result_outlives_later_steps():
    votes = np.float32(np.random.default_rng(0).normal(size=(2, 9000, 2, 3, 16)))
    first = kc.ops.dynamic_routing(votes[0])[0]
    expected = keras.ops.convert_to_numpy(first).copy()
    kc.ops.dynamic_routing(votes[1])
    np.testing.assert_array_equal(keras.ops.convert_to_numpy(first), expected)
