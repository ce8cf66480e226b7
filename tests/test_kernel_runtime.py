"""What the kernels ask of a machine: no compiler, no home folder, no spare thread."""

import dataclasses
import json
import os
import platform
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
from scipy import special

import keras_caps as kc
from keras_caps import backend
from keras_caps.backend import cores
from keras_caps.backend.native import compiler, ir, memory, program
from keras_caps.ops.fused import functions, lanes, team
from tests.layers import checks
from tests.layers.cases import Case, capsules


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


@pytest.mark.integration
def test_a_second_process_compiles_nothing_and_a_forked_one_works(tmp_path):
    first, second = run(tmp_path, "fork"), run(tmp_path)
    assert first["path"] == "kernel" and first["digest"] == second["digest"]
    assert first["compiled"] > second["compiled"] == 0


@pytest.mark.parametrize("trouble", ["no-llvmlite", "broken-llvmlite", "moved-names"])
@pytest.mark.sampled("broken-llvmlite", "moved-names")
@pytest.mark.integration
def test_where_no_kernel_can_be_set_up_the_portable_path_runs(trouble, tmp_path):
    assert run(tmp_path, trouble)["path"] == "portable"


@pytest.mark.slow
def test_twenty_interrupts_of_fit_each_leave_a_usable_model(tmp_path, monkeypatch):
    for variable in "NPROC", "TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS":
        monkeypatch.setenv(variable, "4")
    assert run(tmp_path, "interrupted")["usable"] == 20


def bits_by_threads(case, batch, monkeypatch):
    _, layer = case.model()
    found = []
    for count in 1, 3, 16:
        monkeypatch.setattr(
            backend._chosen(), "thread_count", lambda count=count: count
        )
        outputs, _, gradients = checks.differentiate(layer, case.inputs(batch))
        found.append(b"".join(x.tobytes() for x in outputs + gradients))
    assert getattr(layer, "routing", layer).path_taken == "kernel"
    return found


@pytest.mark.parametrize("kind", ["dense", "shared", "conv"])
@pytest.mark.parametrize("name", kc.layers.ROUTINGS)
@pytest.mark.sampled("em-conv", "dynamic-dense", "self-shared")
def test_1_3_and_16_threads_give_the_same_bits(name, kind, monkeypatch):
    # This is compiled in, so the sizes below are ones that no other test has.
    monkeypatch.setattr(team, "WORTH_A_THREAD", 1)
    routing = kc.layers.ROUTINGS[name](7, 3, share_transform=kind == "shared")
    case = Case(lambda: routing, capsules(301, 6), None)
    if kind == "conv":
        case = Case(lambda: kc.ConvCapsule1D(routing, 3), capsules(9, 11, 6), None)
    for batch in 1, 21:
        first, *others = bits_by_threads(case, batch, monkeypatch)
        assert others == [first, first]
    assert sum(x.name.startswith("keras_caps") for x in threading.enumerate()) >= 15


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux's threads are placed")
def test_a_helper_keeps_off_the_callers_core(monkeypatch):
    allowed = os.sched_getaffinity(0)
    monkeypatch.setattr(backend._chosen(), "thread_count", lambda: 2)
    kc.DynamicRouting(10, 16)(np.ones((16, 500, 8), "float32"))
    (helper,) = (x for x in threading.enumerate() if x.name == "keras_caps_1")
    own = os.sched_getaffinity(helper.native_id)
    assert own <= allowed == os.sched_getaffinity(0)
    assert len(own) == max(len(allowed) - 1, 1)


def test_a_thread_that_fails_to_start_costs_only_its_help(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    votes = np.float32(np.random.default_rng(0).normal(size=(64, 10, 400, 16)))
    expected = keras.ops.convert_to_numpy(kc.ops.dynamic_routing(votes)[0])
    monkeypatch.setattr(threading.Thread, "start", refuse)
    monkeypatch.setattr(backend._chosen(), "thread_count", lambda: 100)
    for _ in range(2):
        pose = keras.ops.convert_to_numpy(kc.ops.dynamic_routing(votes)[0])
        np.testing.assert_array_equal(pose, expected)


@pytest.mark.parametrize(
    "groups, files, expected",
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        (
            "4:cpu,cpuacct:/docker/1",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "50",
                "cpu,cpuacct/cpu.cfs_period_us": "100",
            },
            1,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
def test_a_container_gets_the_threads_of_its_quota(
    groups, files, expected, tmp_path, monkeypatch
):
    for name, text in (files | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cores, "_GROUPS", tmp_path)
    monkeypatch.setattr(cores, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(cores, "_quotas", cores._quotas.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert cores.usable() == expected


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="turns x86 features off")
@pytest.mark.parametrize("processor, width", [("avx2", 8), ("sse", 4)])
def test_narrower_vectors_give_the_same_results(tmp_path, processor, width):
    assert run(tmp_path, processor)["width"] == width


def load_and_run():
    with ir.module() as module, ir.function("double", 1) as (x,):
        ir.leave(2 * x)
    return compiler.from_python(*compiler.load(module.source, "double"), 1)(21)


def test_a_cache_that_cannot_be_written_or_is_damaged_does_no_harm(
    tmp_path, monkeypatch
):
    (tmp_path / "file").touch()  # Permissions would not stop root.
    monkeypatch.setenv("KERAS_CAPS_CACHE", str(tmp_path / "file"))
    assert load_and_run() == 42
    monkeypatch.setenv("KERAS_CAPS_CACHE", str(tmp_path / "cache"))
    load_and_run()
    (stored,) = compiler.cache_folder().iterdir()
    whole = stored.read_bytes()
    stored.write_bytes(whole[: len(whole) // 2])
    assert load_and_run() == 42
    assert stored.read_bytes() == whole


@pytest.mark.parametrize("opened", ["nothing", "folder", "file", "owner"])
def test_a_cache_that_others_can_write_is_not_read(opened, tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_CAPS_CACHE", str(tmp_path / "cache"))
    load_and_run()
    (stored,) = compiler.cache_folder().iterdir()
    if opened == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: stored.stat().st_uid + 1)
    elif opened != "nothing":
        (stored if opened == "file" else stored.parent).chmod(0o777)
    with mock.patch.object(
        compiler, "_object_code", wraps=compiler._object_code
    ) as made:
        assert load_and_run() == 42
    assert made.call_count == (opened != "nothing")


def test_two_models_train_in_two_threads_as_they_do_alone():
    poses = np.float32(np.random.default_rng(0).normal(size=(240, 600, 4)))

    def make(cls):
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [keras.Input((600, 4)), cls(3, 4), kc.CapsuleActivation()]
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


@dataclasses.dataclass(frozen=True)
class Elementwise(program.Program):
    function: object
    inputs, output_dtypes = [(1, "float32")], ["float32"]

    def output_shapes(self, shapes):
        return shapes

    def trace(self, inputs, outputs):
        x, y = (lanes.Array.of(z[0].address, "lanes") for z in (inputs, outputs))
        for i in ir.loop(inputs[0].shape[0] // compiler.WIDTH):
            y[i] = self.function(x[i])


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
    x = np.float32([np.nan, *x[1:]])
    (y,) = Elementwise(function)(x)
    np.testing.assert_allclose(
        y,
        expected(np.float64(x)),
        rtol=1e-6,
        atol=1e-7 if function is functions.log else 1e-37,
    )


def test_memory_is_reused_only_once_no_view_of_it_is_left():
    first = memory.empty((1000, 1000))
    address, view = first.ctypes.data, first[3:].ravel()
    del first
    second = memory.empty((1000, 1000))
    assert not np.shares_memory(second, view)
    del view
    assert memory.empty((999, 1000)).ctypes.data == address
    assert address % 64 == 0


def page_flags(address):
    """What Linux says of the memory at this address."""
    mappings = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$",
        Path("/proc/self/smaps").read_text(),
        re.MULTILINE | re.DOTALL,
    )
    (flags,) = (x for a, b, x in mappings if int(a, 16) <= address < int(b, 16))
    return flags.split()


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages"
)
@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="for TensorFlow")
def test_a_very_large_result_of_xla_asks_for_huge_pages():
    import tensorflow as tf

    from keras_caps.backend.tensorflow_kernel import in_xla

    pytest.importorskip("tensorflow", "2.22")
    numbering = tf.function(lambda x: in_xla(program._NUMBERING, x), jit_compile=True)
    result = np.asarray(memoryview(numbering(tf.zeros(2**23, "int32"))[0]))
    np.testing.assert_array_equal(result, np.arange(2**23))
    assert "hg" in page_flags(result.ctypes.data + result.nbytes // 2)


def test_a_result_outlives_later_steps():
    votes = np.float32(np.random.default_rng(0).normal(size=(2, 9000, 2, 3, 16)))
    first = kc.ops.dynamic_routing(votes[0])[0]
    expected = keras.ops.convert_to_numpy(first).copy()
    kc.ops.dynamic_routing(votes[1])
    np.testing.assert_array_equal(keras.ops.convert_to_numpy(first), expected)
