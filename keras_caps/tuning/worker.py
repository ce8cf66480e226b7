"""One process of a search: the chief, or a worker that runs a few trials and exits.

It reads its pickled `Job` from standard input, which only its parent writes to.
"""

import dataclasses
import os
import pickle
import sys
import threading
from pathlib import Path
from typing import Any

import keras
import keras_tuner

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
    dtype_policy: str
    after_crash: bool = False

    def make_tuner(self) -> keras_tuner.Tuner:
        """A stock tuner, which goes on from the state in `folder` if there is one."""
        kinds: dict[str, tuple[Any, dict[str, int]]] = {
            "random": (keras_tuner.RandomSearch, {"max_trials": self.max_trials}),
            "hyperband": (keras_tuner.Hyperband, {"max_epochs": self.epochs}),
            "bayesian": (
                keras_tuner.BayesianOptimization,
                {
                    "max_trials": self.max_trials,
                    "num_initial_points": max(2, self.max_trials // 3),
                },
            ),
        }
        kind, options = kinds[self.tuner]
        tuner = kind(
            self.hypermodel,
            objective=self.hypermodel.objective,
            seed=self.seed + 1,  # KerasTuner takes 0 for no seed
            max_consecutive_failed_trials=self.max_trials + 1,
            directory=str(self.folder.parent),
            project_name=self.folder.name,
            **options,
        )
        if isinstance(tuner.oracle, keras_tuner.Oracle):
            tuner.oracle.max_trials = self.max_trials
            _requeue_unfinished(tuner.oracle)
        return tuner


def _requeue_unfinished(oracle: keras_tuner.Oracle) -> None:
    # KerasTuner saves a trial and its own state apart. After a kill between the two
    # it would repeat a finished trial, or forget a started one.
    finished = ("COMPLETED", "FAILED")
    oracle._retry_queue = [
        i for i, t in oracle.trials.items() if t.status not in finished
    ]


def _work(job: Job) -> None:
    keras.config.set_dtype_policy(job.dtype_policy)
    tuner = job.make_tuner()
    run_trial, pre_create_trial, started = tuner.run_trial, tuner.pre_create_trial, []

    def run_unless_it_crashed(trial: Any, **options: Any) -> Any:
        started.append(trial.trial_id)
        if job.after_crash and len(started) == 1:
            raise keras_tuner.errors.FailedTrialError(
                "The trial's process was killed, most likely for lack of memory."
            )
        return run_trial(trial, **options)

    def retire_in_time() -> None:
        if len(started) == TRIALS_PER_PROCESS:
            raise SystemExit(RESTART)
        pre_create_trial()

    tuner.run_trial, tuner.pre_create_trial = run_unless_it_crashed, retire_in_time
    tuner.save()
    tuner.search(verbose=0)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    received = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _work(received)
