import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

backends = pytest.mark.parametrize("backend", ["tensorflow", "jax"])


@backends
@pytest.mark.integration
def test_two_devices_give_the_weights_and_steps_of_one(backend):
    run(backend, "tests.two_devices")


@pytest.mark.slow
@backends
@pytest.mark.parametrize(
    "jobs",
    ["phenotyping", "image_classification shapes", "phenotyping_study shapes_study"],
)
def test_a_job_on_two_devices_ends_and_has_the_gradient_of_one(backend, jobs, tmp_path):
    run(backend, "tests.two_device_jobs", tmp_path, *jobs.split())


@pytest.mark.slow
def test_a_tuners_distribution_strategy_trains_each_hypermodel(tmp_path):
    run("tensorflow", "tests.two_device_search", tmp_path)


def run(backend, *words):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"{backend} is not installed")
    finished = subprocess.run(
        [sys.executable, "-m", *words],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "KERAS_BACKEND": backend, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr[-3000:]
