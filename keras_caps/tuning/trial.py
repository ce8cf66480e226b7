"""What a hypermodel's `fit` can learn of its trial, from the tuner's callbacks."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
from keras_tuner.errors import FatalValueError

from keras_caps.experiments.runs.run_folder import plain
from keras_caps.experiments.runs.training import History
from keras_caps.tuning.files import HISTORY
from keras_caps.tuning.tuner_internals import SaveBestEpoch, TunerCallback


class Execution:
    """One training of a trial. Outside a tuner it is the first, and keeps no files.

    Attributes:
        number: Counts a trial's executions from 0.
        callbacks: Those to call as training goes.
    """

    def __init__(self, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        self._savers = [c for c in callbacks if isinstance(c, SaveBestEpoch)]
        self.callbacks = [c for c in callbacks if c not in self._savers]
        self.number = 0
        # A trial's executions share one saver, and the next trial has a new one.
        for saver in self._savers:
            self.number = saver.execution = getattr(saver, "execution", -1) + 1
        link = next((c for c in callbacks if isinstance(c, TunerCallback)), None)
        self._tuner: Any = link and link.tuner
        self._trial: Any = link and link.trial
        for name in "optimizer", "loss", "metrics":
            if getattr(self._tuner, name, None):
                raise FatalValueError(
                    f"The tuner's `{name}` cannot be used: this hypermodel compiles "
                    "its models as the task's training function does."
                )

    def _folder(self, trial_id: str) -> Path:
        return Path(self._tuner.get_trial_dir(trial_id))

    def checkpoint(self) -> Path | None:
        """Where one of Hyperband's trials keeps its whole state, for its promotion.

        The file starts as a copy of that of the trial which this one goes on from.
        """
        values = self._trial.hyperparameters.values if self._trial else {}
        if "tuner/epochs" not in values:
            return None
        name = f"state-{self.number}.npz"
        path = self._folder(self._trial.trial_id) / name
        path.unlink(missing_ok=True)
        if "tuner/trial_id" in values:
            earlier = self._folder(values["tuner/trial_id"]) / name
            if earlier.exists():
                shutil.copyfile(earlier, path)
        return path

    def finish(self, model: keras.Model, history: History, logs: dict) -> None:
        """Has the tuner save `model`, if it is the best of the trial's executions."""
        for saver in self._savers:
            objective = saver.objective
            if objective.has_value(logs):  # KerasTuner does not add up a list itself
                logs[objective.name] = objective.get_value(logs)
            saver.set_model(model)
            saver.on_epoch_end(0, logs)
        if self._trial and self.number == 0:
            path = self._folder(self._trial.trial_id) / HISTORY
            path.write_text(json.dumps(plain(history)))
