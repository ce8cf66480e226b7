"""All that relies on KerasTuner's private names. `setup.cfg` bounds its version.

The oracles here start at the default settings and survive a kill, and the tuner resumes
under any worker's name.
"""

import copy
import json
import math
from pathlib import Path
from typing import Any

import keras_tuner
from keras_tuner import oracles
from keras_tuner.src.engine.trial import Trial as Trial
from keras_tuner.src.engine.tuner_utils import SaveBestEpoch as SaveBestEpoch
from keras_tuner.src.engine.tuner_utils import TunerCallback as TunerCallback

from keras_caps.experiments.runs.errors import InputError
from keras_caps.experiments.runs.run_folder import atomic
from keras_caps.tuning.files import exiting_if_full, stored_trials

_ENDED = ("COMPLETED", "FAILED")


def find_declared(hp: keras_tuner.HyperParameters, name: str) -> Any:
    """The hyperparameter `name` of the current scope, whatever its further conditions.

    KerasTuner would treat one that has other conditions as a second hyperparameter.
    """
    outer = hp._conditions
    for found in hp._hps.get(hp._get_name(name), ()):
        if found.conditions[: len(outer)] in ([], outer):
            return found
    return None


class ResumingTuner(keras_tuner.Tuner):
    """Continues the search in its folder, with one of this module's oracles."""

    def reload(self) -> None:
        if not self._is_worker():
            space = keras_tuner.HyperParameters()
            self.hypermodel.declare_hyperparameters(space)
            self.oracle.open(space)

    # KerasTuner calls this in place of `reload` if the tuner's name is new, as when
    # one worker becomes two, and would then start the search again.
    _populate_initial_space = reload


class _ResumableOracle(keras_tuner.Oracle):
    """Tries the defaults first, and writes each of its files atomically."""

    def populate_space(self, trial_id: str) -> dict[str, Any]:
        if self.trials:
            return super().populate_space(trial_id)
        defaults = keras_tuner.HyperParameters()
        defaults.merge(self.hyperparameters)
        return {"status": "RUNNING", "values": defaults.values}

    def save(self) -> None:
        self._write(self._get_oracle_fname(), self.get_state())

    def _save_trial(self, trial: Trial) -> None:
        path = Path(self._project_dir, f"trial_{trial.trial_id}", "trial.json")
        self._write(path, trial.get_state())

    def _write(self, path: str | Path, state: dict[str, Any]) -> None:
        with exiting_if_full(Path(self._project_dir)):
            Path(path).parent.mkdir(exist_ok=True)
            with atomic(Path(path)) as partial:
                partial.write_text(json.dumps(state))

    def open(self, space: keras_tuner.HyperParameters) -> None:
        """Resumes the folder's search in its own space, or starts one in `space`."""
        path = Path(self._get_oracle_fname())
        stored = stored_trials(path.parent)
        self.trials = {state["trial_id"]: Trial.from_state(state) for state in stored}
        try:
            state = json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError):
            state = None
        # A trial and the oracle are saved apart, so a kill can come between the two.
        if state and self.trials.keys() >= {*state["start_order"]}:
            self.set_state(state | {"ongoing_trials": {}})
            self.trials = {i: self.trials[i] for i in self.start_order}
        else:
            self._rebuild(space)
        self._retry_queue = [
            i for i, t in self.trials.items() if t.status not in _ENDED
        ]

    def _rebuild(self, space: keras_tuner.HyperParameters) -> None:
        """Restores the state from the trials, if the oracle's own file is unusable."""
        width = len(str(self.max_trials))
        if self.trials:
            space = self.trials[min(self.trials)].hyperparameters.copy()
        self.update_space(space)
        self._seed_state += 1000 * len(self.trials)
        # A new trial's id is the number of trials, so a lost one needs a placeholder.
        for number in range(int(max(self.trials, default=-1))):
            lost = Trial(self.get_space(), f"{number:0{width}}", "FAILED")
            self.trials.setdefault(lost.trial_id, lost)
        self.start_order = sorted(self.trials)
        for trial in self.trials.values():
            self._record_values(trial)
            self._save_trial(trial)


class RandomSearch(_ResumableOracle, oracles.RandomSearchOracle):
    pass


class Bayesian(_ResumableOracle, oracles.BayesianOptimizationOracle):
    pass


class Hyperband(_ResumableOracle, oracles.HyperbandOracle):
    """Its brackets shrink to fit in `max_trials`, beside a full run of the defaults."""

    def __init__(self, *, max_trials: int, max_epochs: int, **options: Any) -> None:
        super().__init__(max_epochs=max_epochs, factor=2 + (max_epochs > 2), **options)
        self.max_trials = max_trials
        # The size of each bracket's first round. With None, KerasTuner chooses it.
        self._entrants: list[int] | None = None
        entrants, left = [], max_trials - 1
        for bracket in reversed(range(self._get_num_brackets())):
            count = self._get_size(bracket, 0)
            while sum(self._rounds(bracket, count)) > left:
                count -= 1
            # Every round must drop a trial.
            count *= len({*self._rounds(bracket, count)}) == bracket + 1
            left -= sum(self._rounds(bracket, count))
            entrants.append(count)
        self._entrants = entrants[::-1]

    def check_it_halves(self) -> None:
        if self.max_epochs < 2:
            raise InputError("Hyperband needs --epochs of 2 or more.")
        if not any((self._entrants or [])[1:]):
            raise InputError(
                f"--max-trials {self.max_trials} is too low for Hyperband, which needs "
                "4 or more: the defaults, two short trials and the better one's sequel."
            )

    def _rounds(self, bracket: int, count: int) -> list[int]:
        return [math.ceil(count / self.factor**step) for step in range(bracket + 1)]

    def _get_size(self, bracket_num: int, round_num: int) -> int:
        if self._entrants is None:
            return super()._get_size(bracket_num, round_num)
        return self._rounds(bracket_num, self._entrants[bracket_num])[round_num]

    def _random_trial(self, trial_id: str, bracket: dict) -> dict[str, Any]:
        if not self._get_size(bracket["bracket_num"], 0):
            return {"status": "IDLE"}  # The next request finds the next bracket.
        return super()._random_trial(trial_id, bracket)

    def populate_space(self, trial_id: str) -> dict[str, Any]:
        # KerasTuner promotes trials only once a whole round has completed, so a failed
        # trial is shown to it as completed, with the worst score.
        trials = self.trials
        self.trials = {i: self._ranked(trial) for i, trial in trials.items()}
        try:
            response = super().populate_space(trial_id)
        finally:
            self.trials = trials
        if not trials:
            whole = {"tuner/epochs": self.max_epochs, "tuner/initial_epoch": 0}
            response["values"] |= whole
        return response

    def _ranked(self, trial: Trial) -> Trial:
        if trial.status == "FAILED":
            trial = copy.copy(trial)
            trial.status = "COMPLETED"
            trial.score = -math.inf if self.objective.direction == "max" else math.inf
        return trial

    def _rebuild(self, space: keras_tuner.HyperParameters) -> None:
        super()._rebuild(space)
        for trial_id, trial in self.trials.items():
            values = trial.hyperparameters.values
            if "tuner/round" in values:
                step, epochs = values["tuner/round"], values["tuner/epochs"]
                while (
                    all(
                        self._get_epochs(bracket["bracket_num"], step) != epochs
                        for bracket in self._brackets
                    )
                    and self._current_bracket
                ):
                    self._increment_bracket_num()
                    self._start_new_bracket()
                for bracket in self._brackets:
                    if self._get_epochs(bracket["bracket_num"], step) == epochs:
                        entry = {
                            "past_id": values.get("tuner/trial_id"),
                            "id": trial_id,
                        }
                        bracket["rounds"][step].append(entry)

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"entrants": self._entrants}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._entrants = state.get("entrants")
