"""Fits any compiled Keras model so that a killed run resumes to the same result."""

import contextlib
import json
import math
import sys
import time
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import keras
import numpy as np
from tqdm import tqdm

from keras_caps.experiments.runs import devices
from keras_caps.experiments.runs.errors import Diverged, InputError
from keras_caps.experiments.runs.run_folder import CHECKPOINT, LOGS, RunFolder, atomic
from keras_caps.layers import Routing

History = list[dict[str, Any]]


def fit(
    model: keras.Model,
    batches: Callable[[int], Any],
    *,
    epochs: int,
    validate: Callable[[keras.Model], Mapping[str, float]],
    monitor: str,
    mode: Literal["min", "max"],
    folder: RunFolder | None = None,
    checkpoint: Path | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    halve_after: int | None = None,
    stop_after: int | None = None,
    on_best: Callable[[int], None] | None = None,
    verbose: bool = True,
) -> History:
    """Trains `model`, and leaves it with the weights of its best epoch.

    If the optimiser averages the weights (`use_ema`), the average is what is
    validated and kept, while training goes on from the weights themselves.

    Args:
        model: A built and compiled model.
        batches: Gives the batches of an epoch, counted from 0, in any form that
            `model.fit` takes as its only argument. It must depend on nothing but
            the epoch, for a resumed run to equal an uninterrupted one.
        epochs: The most epochs to train for.
        validate: Gives named validation scores of the model, after each epoch.
        monitor: The name of the score that picks the best epoch.
        mode: Whether the lowest or the highest `monitor` is best.
        folder: An open run folder, for the checkpoint and TensorBoard's logs.
        checkpoint: Without a folder, the file to go on from and to save to.
        callbacks: They see one training of all the epochs, with validation scores.
            What they add to an epoch's logs is kept in its row.
        halve_after: Halve the learning rate after this many epochs with no new best.
        stop_after: Stop after this many epochs with no new best.
        on_best: Called with the epoch, counted from 1, whenever `model` is the best
            so far. After a kill it may be called for the same epoch again.
        verbose: Show progress on standard error.

    Returns:
        A row per epoch: `epoch`, `batches` so far, `learning_rate`, the training
        `loss` and metrics, the validation scores, the wall `seconds` and
        `cpu_seconds` of its training steps, the `best_epoch` so far, and the
        `routing_path` that the steps took, if the model routes.
    """
    if epochs < 1:
        raise InputError(f"`epochs` must be at least 1. Received: epochs={epochs}")
    if not model.built:
        raise ValueError("`fit` needs a built model: start it with a `keras.Input`.")
    optimizer = model.optimizer
    if not optimizer.built:
        with devices.scope_of(model):
            optimizer.build(model.trainable_variables)
    # Unlike `weights`, `variables` includes the state of the dropout seeds.
    state = [*model.variables, *optimizer.variables]
    checkpoint = folder.claim(CHECKPOINT) if folder else checkpoint
    history, best = _resume(checkpoint, state)
    if history and verbose:
        print(f"Resuming after epoch {len(history)}.", file=sys.stderr)

    logs: dict[str, Any] = {}
    # Keras gives the callbacks a copy of the logs. This one is called last, and so
    # collects what the others have added.
    last = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda _, seen: logs.update(seen)
    )
    listeners = keras.callbacks.CallbackList(
        [*callbacks, last], model=model, epochs=epochs, steps=None, verbose=0
    )
    listeners.on_train_begin()
    path = None
    while len(history) < epochs and not _should_stop(history, stop_after):
        epoch = len(history) + 1
        watcher = _EpochWatcher(listeners, f"Epoch {epoch}/{epochs}", verbose)
        listeners.on_epoch_begin(epoch - 1)
        rate = float(_value(optimizer.learning_rate))
        row: dict[str, Any] = {"epoch": epoch, "learning_rate": rate}
        data = devices.evenly_split(batches(epoch - 1), devices.replicas(model))
        with contextlib.closing(watcher), devices.shared_statistics(model):
            model.fit(
                _without_autotuning(data), shuffle=False, verbose=0, callbacks=[watcher]
            )
        # On JAX, the weights now share their arrays with the optimiser's averages.
        # `predict` frees the arrays that it is given, so the weights get copies.
        _assign(model.variables, [_value(variable) for variable in model.variables])
        # The path is read once. Later epochs reuse the traced step, so by then the
        # layers report the path of validation.
        if not path and (path := _path_taken(model)) and verbose:
            print(f"Routing trains on the {path} path.", file=sys.stderr)
        if path:
            row["routing_path"] = path
        row["batches"] = int(_value(optimizer.iterations))
        scores = {name: float(score) for name, score in validate(model).items()}
        logs.clear()
        listeners.on_epoch_end(epoch - 1, watcher.logs | scores)
        row |= {name: float(value) for name, value in logs.items()}

        row["best_epoch"] = history[-1]["best_epoch"] if history else 0
        if _is_best(row, history, monitor, mode):
            row["best_epoch"] = epoch
            best = [_value(variable) for variable in model.variables]
            if on_best:
                on_best(epoch)
        history.append(row)

        _assign(model.variables, watcher.state)
        stale = epoch - row["best_epoch"]
        if halve_after and stale and stale % halve_after == 0:
            optimizer.learning_rate = rate / 2
        if checkpoint:
            _save(checkpoint, state, best, history)
        if folder:
            _log(folder, row)
        if verbose:
            shown = "  ".join(f"{name} {row[name]:.4f}" for name in ("loss", *scores))
            mark = "" if stale else "  best so far"
            line = f"{watcher.title}  {row['seconds']:.1f} s  {shown}{mark}"
            print(line, file=sys.stderr)
        if model.stop_training:
            break
    listeners.on_train_end()

    if not best:
        raise Diverged(
            f"Training diverged: the loss was {history[-1]['loss']} and {monitor} was "
            f"{history[-1][monitor]}. Try a lower learning rate."
        )
    if verbose and not math.isfinite(history[-1]["loss"]):
        print("Training diverged; keeping the best earlier epoch.", file=sys.stderr)
    _assign(model.variables, best)
    return history


def routing_path(history: History) -> str | None:
    """The path that the routing layers trained on; `"a and b"` if there were two."""
    return _joined(row.get("routing_path") for row in history)


def _path_taken(model: keras.Model) -> str | None:
    layers = model._flatten_layers()
    return _joined(layer.path_taken for layer in layers if isinstance(layer, Routing))


def _joined(paths: Iterable[str | None]) -> str | None:
    names = {name for path in paths if path for name in path.split(" and ")}
    return " and ".join(sorted(names)) or None


def _without_autotuning(data: Any) -> Any:
    # Closing an iterator waits for the autotuner, whose sleep doubles up to a minute.
    # That would leave the machine idle after each epoch for up to as long again.
    if not hasattr(data, "with_options"):
        return data
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    return data.with_options(options)


class _EpochWatcher(keras.callbacks.Callback):
    """Times an epoch, and takes its state before Keras swaps averaged weights in."""

    def __init__(self, listeners: Any, title: str, verbose: bool) -> None:
        super().__init__()
        self.listeners = listeners
        self.title = title
        self.bar = tqdm(
            desc=title, unit="batch", leave=False, disable=None if verbose else True
        )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.bar.total = self.params["steps"]
        self.started = time.perf_counter(), time.process_time()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.listeners.on_train_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.listeners.on_train_batch_end(batch, logs)
        self.bar.update(min(batch + 1, self.bar.total or math.inf) - self.bar.n)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.logs = {name: float(value) for name, value in logs.items()}
        self.logs["seconds"] = time.perf_counter() - self.started[0]
        self.logs["cpu_seconds"] = time.process_time() - self.started[1]
        self.state = [_value(variable) for variable in self.model.variables]

    def close(self) -> None:
        self.bar.close()


def _value(variable: Any) -> np.ndarray:
    return np.array(keras.ops.convert_to_numpy(variable))


def _assign(variables: Sequence[Any], values: Sequence[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _is_best(row: dict[str, float], history: History, monitor: str, mode: str) -> bool:
    if not (math.isfinite(row["loss"]) and math.isfinite(row[monitor])):
        return False
    if not row["best_epoch"]:
        return True
    gain = row[monitor] - history[int(row["best_epoch"]) - 1][monitor]
    return gain > 0 if mode == "max" else gain < 0


def _should_stop(history: History, stop_after: int | None) -> bool:
    if not history:
        return False
    last = history[-1]
    stale = last["epoch"] - last["best_epoch"]
    return not math.isfinite(last["loss"]) or stale >= (stop_after or math.inf)


def _save(
    path: Path, state: Sequence[Any], best: list[np.ndarray], history: History
) -> None:
    # One file, so that a kill cannot leave its parts from different epochs.
    arrays: dict[str, Any] = {"history": json.dumps(history)}
    arrays |= {f"state_{i}": _value(variable) for i, variable in enumerate(state)}
    arrays |= {f"best_{i}": value for i, value in enumerate(best)}
    with atomic(path) as partial:
        np.savez(partial, **arrays)


def _resume(
    path: Path | None, state: Sequence[Any]
) -> tuple[History, list[np.ndarray]]:
    if path is None or not path.exists():
        return [], []
    try:
        with np.load(path) as saved:
            _assign(state, [saved[name] for name in saved if name.startswith("state")])
            best = [saved[name] for name in saved if name.startswith("best")]
            return json.loads(saved["history"].item()), best
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is damaged, or belongs to another network. "
            "Delete it to train from the start."
        ) from error


def _log(folder: RunFolder, row: dict[str, Any]) -> None:
    # TensorBoard is slow to import. Its `Writer` is not used, because that writes in
    # another thread, whose errors would not reach the caller.
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.plugins.scalar.summary_v2 import scalar_pb
    from tensorboard.summary.writer.record_writer import RecordWriter

    now, epoch = time.time(), row["epoch"]
    events = [Event(wall_time=now, file_version="brain.Event:2")]
    events += [
        Event(wall_time=now, step=epoch, summary=scalar_pb(name, value))
        for name, value in row.items()
        if name not in ("epoch", "routing_path")
    ]
    try:
        with (
            folder.adding_to(LOGS) as logs,
            (logs / f"events.out.tfevents.{now:.0f}.{epoch:06}").open("wb") as file,
        ):
            for event in events:
                RecordWriter(file).write(event.SerializeToString())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder.path / LOGS)) from error
