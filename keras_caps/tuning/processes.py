"""Starts a search's chief and workers on this machine, and keeps them going."""

import contextlib
import dataclasses
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable

import cloudpickle

from keras_caps.experiments.runs.devices import gpu_count
from keras_caps.experiments.runs.errors import InputError
from keras_caps.tuning.files import DISK_FULL, is_full
from keras_caps.tuning.worker import RESTART, Job

LOOPBACK = "127.0.0.1"


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def _is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((LOOPBACK, port)) == 0


def _gpus() -> list[str]:
    count = gpu_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (visible.split(",") if visible else list(map(str, range(count))))[:count]


def _import_path() -> str:
    """This process's import path, so that a worker imports the same modules.

    A notebook's path starts with "", for the current folder. That goes last, so that
    no file there can stand in for a package.
    """
    entries = sorted(sys.path, key=lambda entry: not os.path.isabs(entry))
    return os.pathsep.join(map(os.path.abspath, entries))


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
        self.waiting: list[str] = []
        self.gpus = _gpus()

    def environment(self, name: str) -> dict[str, str]:
        variables = {k: v for k, v in os.environ.items() if "KERASTUNER_" not in k}
        variables["PYTHONPATH"] = _import_path()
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
                # -P keeps the current folder off the front of the import path.
                [sys.executable, "-P", "-m", "keras_caps.tuning.worker"],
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
            # Unlike pickle, cloudpickle can send a function of the user's own script.
            cloudpickle.dump(job, process.stdin)
            process.stdin.flush()

    def stop(self) -> None:
        while self.running:
            _stop(self.running.popitem()[1])

    def tend(self, crashes_left: int) -> int:
        """Starts what is due, and returns how many processes had crashed."""
        # The workers fail when the chief ends. So the chief, which started first, is
        # polled after them and handled before them.
        polled = [(name, self.running[name].poll()) for name in reversed(self.running)]
        crashes = 0
        for name, status in reversed(polled):
            if status is None:
                continue
            crashed = status < 0 and crashes < crashes_left
            if status not in (0, RESTART):
                self._explain(name, status, crashed)
            if name == "chief":
                self.stop()
                if crashed:
                    self.begin()
                return crashed
            _stop(self.running.pop(name))
            if status:
                self.start(name, after_crash=crashed)
                crashes += crashed
        if self.waiting and (not self.port or _is_listening(self.port)):
            while self.waiting:
                self.start(self.waiting.pop(0))
        return crashes

    def _explain(self, name: str, status: int, can_go_on: bool) -> None:
        folder = self.job.folder
        if status == DISK_FULL or is_full(folder):
            raise InputError(
                f"The disk that holds {folder} is full. Make room, and the same "
                "command goes on from the trials that have finished."
            )
        if not can_go_on:
            raise InputError(
                f"The search's process {name} ended with status {status}. "
                f"See {folder / name}.log."
            )

    def begin(self) -> None:
        """Starts the chief. The workers follow once it listens."""
        self.waiting = [*self.names]
        if self.port:
            self.port = _free_port()
            self.start("chief")

    @property
    def is_at_work(self) -> bool:
        return bool(self.running.keys() - {"chief"} or (self.waiting and self.running))


def run_search(job: Job, workers: int, on_tick: Callable[[], None]) -> None:
    """Returns when the search is over. One worker needs no chief."""
    team, crashes_left = _Team(job, workers), 2 * job.max_trials
    try:
        team.begin()
        team.tend(crashes_left)
        while team.is_at_work:
            time.sleep(0.5)
            crashes_left -= team.tend(crashes_left)
            on_tick()
    finally:
        team.stop()
