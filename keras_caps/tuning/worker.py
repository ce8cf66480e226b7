"""One process of a search: the chief, or a worker that runs a few trials and exits.

It reads its pickled `Job` from standard input, which only its parent writes to.
"""

import dataclasses
import os
import pickle
import sys
import threading
import time
from pathlib import Path
from typing import Any

import keras_tuner

from keras_caps.tuning import tuner_internals
from keras_caps.tuning.files import exiting_if_full
from keras_caps.tuning.hypermodels import TaskHyperModel

# TensorFlow never frees compiled code, so a fresh process is what keeps memory flat.
TRIALS_PER_PROCESS = 5
RESTART = 75  # the exit status that asks for the next process


@dataclasses.dataclass(frozen=True)
class Job:
    hypermodel: TaskHyperModel
    tuner: str
    max_trials: int
    epochs: int
    seed: int
    folder: Path
    after_crash: bool = False

    def make_oracle(self) -> Any:
        options = {
            "objective": self.hypermodel.objective,
            "max_trials": self.max_trials,
            "seed": self.seed + 1,  # KerasTuner takes 0 for no seed
            "max_consecutive_failed_trials": self.max_trials + 1,
        }
        if self.tuner == "hyperband":
            return tuner_internals.Hyperband(max_epochs=self.epochs, **options)
        if self.tuner == "bayesian":
            random_ones = max(2, self.max_trials // 3)
            return tuner_internals.Bayesian(num_initial_points=random_ones, **options)
        return tuner_internals.RandomSearch(**options)


class _Tuner(tuner_internals.ResumingTuner):
    """Runs a few of the job's trials, and then asks for a new process."""

    def __init__(self, job: Job) -> None:
        self.job, self.trials_run, self.is_waiting = job, 0, False
        super().__init__(
            job.make_oracle(),
            job.hypermodel,
            directory=str(job.folder.parent),
            project_name=job.folder.name,
        )

    def pre_create_trial(self) -> None:
        if self.trials_run == TRIALS_PER_PROCESS:
            raise SystemExit(RESTART)
        if self.is_waiting:
            time.sleep(0.5)  # for another worker's trial, which Hyperband may promote
        self.is_waiting = True

    def run_trial(self, trial: Any, **options: Any) -> Any:
        self.trials_run, self.is_waiting = self.trials_run + 1, False
        with exiting_if_full(self.job.folder):
            if self.job.after_crash and self.trials_run == 1:
                mark = Path(self.get_trial_dir(trial.trial_id), "killed")
                if mark.exists():
                    raise keras_tuner.errors.FailedTrialError(
                        "Its process was killed twice, most likely for lack of memory."
                    )
                mark.touch()
            return super().run_trial(trial, **options)


def _work(job: Job) -> None:
    with exiting_if_full(job.folder):
        tuner = _Tuner(job)
        tuner.save()
        tuner.search(verbose=0)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    received = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _work(received)
