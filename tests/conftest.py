import gc
import os
import warnings
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("MPLBACKEND", "Agg")
# Two test workers fill two cores, and further threads would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The tests' tensors are tiny, so XLA would spend far longer optimising than running.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true",
)

settings.register_profile(
    "quick",
    max_examples=20,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

CACHE = Path(__file__).resolve().parents[1] / ".pytest_cache" / "kernels"
SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Marks as slow the cases of a sweep that its `sampled` mark does not name."""
    found = yield
    cases = found if isinstance(found, list) else []
    if cases and (mark := cases[0].get_closest_marker("sampled")):
        named = {case.callspec.id: case for case in cases}
        assert {*mark.args} <= {*named}, f"{cases[0].originalname} has only {[*named]}"
        # PyTorch traces nothing, so there the whole sweep is cheap.
        if os.environ.get("KERAS_BACKEND") != "torch":
            for name in named.keys() - mark.args:
                named[name].add_marker(pytest.mark.slow)
    return found


def pytest_collection_finish():
    # Or else each of Keras's own collections goes through all that was imported.
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    """Finds real data that is kept beside the checkout, or skips the test."""

    def find(name):
        if not (SHARED / name).exists():
            pytest.skip(f"needs ../shared/{name}, which is not part of the repository")
        return SHARED / name

    return find


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """Keeps the tests out of the user's own prepared datasets and compiled kernels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_CAPS_CACHE", str(CACHE))
        patch.setenv("TFDS_DATA_DIR", str(tmp_path_factory.mktemp("tfds")))
        yield


@pytest.fixture
def untraced():
    """For tests of what surrounds a few steps, which take less time than a trace."""
    import tensorflow as tf

    tf.config.run_functions_eagerly(True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Even though the `tf.config")
        yield
    tf.config.run_functions_eagerly(False)


@pytest.fixture
def without_workers(monkeypatch):
    """Runs a search in the test's own process."""
    from keras_caps.tuning import worker

    monkeypatch.setattr(
        "keras_caps.tuning.search.run_search", lambda job, *_: worker._work(job)
    )


@pytest.fixture(scope="module")
def few_trees():
    """Cuts a report's gradient-boosted trees down to what a toy cohort needs."""
    baselines = "keras_caps.experiments.clinical.baselines"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(f"{baselines}._LEAVES", (4,))
        patch.setattr(f"{baselines}._TREES_AT_ONCE", 30)
        patch.setattr(f"{baselines}._MOST_TREES", 30)
        yield
