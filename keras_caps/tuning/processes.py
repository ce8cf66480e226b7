"""Starts a search's chief and workers on this machine, and keeps them going."""

import contextlib
import dataclasses
import os
import pickle
import socket
import subprocess
import sys
import time
from collections.abc import Callable

from keras_caps.experiments.runs.errors import InputError
from keras_caps.tuning.worker import RESTART, Job

LOOPBACK = "127.0.0.1"


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def _is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((LOOPBACK, port)) == 0


def _gpus() -> list[str]:
    import tensorflow as tf

    count = len(tf.config.list_physical_devices("GPU"))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (visible.split(",") if visible else list(map(str, range(count))))[:count]


def _stop(process: subprocess.Popen) -> None:
    process.kill()
    process.wait()
    with contextlib.suppress(BrokenPipeError):
        if process.stdin:
            process.stdin.close()


class _Team:
    def __init__(self, job: Job, workers: int) -> None:
        self.job = job
        self.port = _free_port() if workers > 1 else None
        self.names = [f"tuner{number}" for number in range(workers)]
        self.running: dict[str, subprocess.Popen] = {}
        self.gpus = _gpus()

    def environment(self, name: str) -> dict[str, str]:
        variables = {k: v for k, v in os.environ.items() if "KERASTUNER_" not in k}
        if self.port:
            variables |= {
                "KERASTUNER_TUNER_ID": name,
                "KERASTUNER_ORACLE_IP": LOOPBACK,
                "KERASTUNER_ORACLE_PORT": str(self.port),
                "no_grpc_proxy": LOOPBACK,
            }
        if name == "chief":
            variables["CUDA_VISIBLE_DEVICES"] = ""
        elif self.gpus:
            turn = self.names.index(name) % len(self.gpus)
            variables["CUDA_VISIBLE_DEVICES"] = self.gpus[turn]
        return variables

    def start(self, name: str, *, after_crash: bool = False) -> None:
        with (self.job.folder / f"{name}.log").open("a") as log:
            process = self.running[name] = subprocess.Popen(
                [sys.executable, "-m", "keras_caps.tuning.worker"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self.environment(name),
                # Ctrl-C is for the parent, which then stops its children.
                start_new_session=True,
            )
        assert process.stdin
        with contextlib.suppress(BrokenPipeError):
            job = dataclasses.replace(self.job, after_crash=after_crash)
            pickle.dump(job, process.stdin)
            process.stdin.flush()

    def tend(self, crashes_left: int) -> int:
        """Replaces the processes that have exited, and returns how many had crashed."""
        crashes = 0
        for name, process in list(self.running.items()):
            status = process.poll()
            if status is None:
                continue
            _stop(self.running.pop(name))
            crashed = status < 0 and name != "chief" and crashes < crashes_left
            if crashed or status == RESTART:
                self.start(name, after_crash=crashed)
                crashes += crashed
            elif status:
                raise InputError(
                    f"The search's process {name} ended with status {status}. "
                    f"See {self.job.folder / name}.log."
                )
        return crashes


def run_search(job: Job, workers: int, on_tick: Callable[[], None]) -> None:
    """Returns when the search is over. One worker needs no chief."""
    team, crashes_left = _Team(job, workers), job.max_trials
    try:
        if team.port:
            team.start("chief")
            while not _is_listening(team.port):
                team.tend(0)
                time.sleep(0.2)
        for name in team.names:
            team.start(name)
        while team.running.keys() - {"chief"}:
            time.sleep(0.5)
            crashes_left -= team.tend(crashes_left)
            on_tick()
    finally:
        for process in team.running.values():
            _stop(process)
