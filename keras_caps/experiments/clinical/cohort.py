"""Labelled stays in three splits, with the names and roles of their channels."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical import event_tables, label_tables, unusual_stays
from keras_caps.experiments.clinical.table_stays import (
    FIRST_READING,
    READING,
    TableStays,
    read_stays,
)
from keras_caps.experiments.clinical.windows import channel_count, checked_series, pick
from keras_caps.experiments.runs.errors import InputError

SPLITS = ("train", "validation", "test")
# Beyond this, a table's stays are laid out one at a time, as they are asked for.
_LAID_OUT_BYTES = 256 << 20


class Split(NamedTuple):
    series: Sequence[np.ndarray]  # each [steps, channels]
    labels: np.ndarray  # [stays, labels]: 1, 0, or -1 for unknown


class Cohort:
    """The data of a phenotyping run or study.

    Args:
        train: A pair `(series, labels)`. `series` holds a `[steps, channels]`
            array for each stay, of any length and not normalised; an all-zero row
            at either end is padding. `labels` is `[stays, labels]`, of 1, 0, and
            -1 or NaN for unknown.
        validation: The same, for choosing the epoch and the settings.
        test: The same, for the final scores.
        name: What reports call the data.
        channel_names: A name for each channel.
        label_names: A name for each label.
        continuous: Maps each continuous variable's name to its value channel and
            its mask channel, which is 1 at the steps where it was measured.
        mask_channels: Further masks, such as those of categorical variables.
        demographics: Maps `"age"` (years) and `"sex"` (0 female, 1 male) to their
            channels, for scores by subgroup.
        primary_label: The label that matters most, if one does. It weighs more in
            the loss, and reports lead with it.
        simulated: Whether results must say that the stays are not real.
        source: JSON values that tell `keras-caps predict` how to read new stays.

    Example:

    >>> import numpy as np
    >>> from keras_caps.experiments import Cohort
    >>> series = np.random.default_rng(0).normal(size=(100, 24, 3))
    >>> Cohort.from_arrays(series, series[:, -1, :2] > 0, name="noise")
    <Cohort noise: 70 + 15 + 15 stays, 3 channels, 2 labels>
    """

    def __init__(
        self,
        train: tuple[Any, Any],
        validation: tuple[Any, Any],
        test: tuple[Any, Any],
        *,
        name: str = "your data",
        channel_names: Sequence[str] | None = None,
        label_names: Sequence[str] | None = None,
        continuous: Mapping[str, Sequence[int]] | None = None,
        mask_channels: Sequence[int] = (),
        demographics: Mapping[str, int] | None = None,
        primary_label: str | None = None,
        simulated: bool = False,
        source: Mapping[str, Any] | None = None,
    ) -> None:
        self.train = _checked_split("train", *train)
        shape = channel_count(self.train.series), self.train.labels.shape[1]
        self.validation = _checked_split("validation", *validation, *shape)
        self.test = _checked_split("test", *test, *shape)
        self.name = name
        self.channel_names = _names("channel", channel_names, shape[0])
        self.label_names = _names("label", label_names, shape[1])
        self.continuous = {
            str(variable): (int(value), int(mask))
            for variable, (value, mask) in (continuous or {}).items()
        }
        self.mask_channels = [int(channel) for channel in mask_channels]
        self.demographics = dict(demographics or {})
        self.primary_label = primary_label
        self.simulated = simulated
        self.source = dict(source or {})
        # The builders' datasets fill their own gaps, and come cropped to the window.
        is_own = self.continuous and "dataset" not in self.source
        self.reading = READING if is_own else FIRST_READING
        # Each split's series as version 0.1 read a table, for its runs to resume.
        self.first_read: list[Sequence[np.ndarray]] = []

        roles = [*self.mask_channels, *self.demographics.values()]
        roles += [channel for pair in self.continuous.values() for channel in pair]
        if wrong := [channel for channel in roles if not 0 <= channel < shape[0]]:
            raise InputError(f"There is no channel {wrong[0]}: stays have {shape[0]}.")
        if wrong_keys := self.demographics.keys() - {"age", "sex"}:
            raise InputError(f"`demographics` takes age and sex, not {wrong_keys}.")
        if primary_label is not None and primary_label not in self.label_names:
            raise InputError(
                f"The primary label {primary_label!r} is not among {self.label_names}."
            )

    @classmethod
    def from_arrays(
        cls,
        series: Any,
        labels: Any,
        *,
        splits: Sequence[str] | None = None,
        seed: int = 0,
        **description: Any,
    ) -> Self:
        """Divides one `(series, labels)` into the three splits.

        `splits` gives `"train"`, `"validation"` or `"test"` for each stay. Without
        it, stays are dealt at random by `seed`, 70 to 15 to 15. Give it wherever a
        patient can have several stays, and keep those together. The other
        arguments are those of `Cohort`.
        """
        if isinstance(labels, pd.DataFrame):
            description.setdefault("label_names", list(labels.columns))
        series, labels = _checked_split("given", series, labels)
        rows = _split_rows(len(series), splits, seed)
        parts = [(pick(series, part), labels[part]) for part in rows]
        return cls(*parts, **description)

    @classmethod
    def from_table(
        cls,
        events: pd.DataFrame,
        labels: pd.DataFrame,
        *,
        step: float = 1.0,
        seed: int = 0,
        **description: Any,
    ) -> Self:
        """Builds a cohort from a table of measurements and a table of labels.

        Args:
            events: The columns `id`, `time`, `variable` and `value`. Times are
                hours, durations or timestamps, and empty for a value that holds for
                the whole stay. Variables called `age` and `sex` also give scores
                by subgroup.
            labels: An `id` column or index, a column for each label, and if you
                like a `split` column, as `from_arrays` takes it.
            step: The hours in one step of the series.
            seed: Deals the stays into splits, if there is no `split` column.
            **description: `name`, `primary_label` or `simulated`.
        """
        table = event_tables.EventTable.of_frame(events)
        table.survey()
        stays = read_stays(table, step)
        variables = stays.variables
        labels, splits = label_tables.labels_by_id(labels, list(stays.names))
        lowered = [variable.lower() for variable in variables]
        unusual_stays.warn_of_like_names(variables)
        usual = unusual_stays.usual_times(table, stays)
        cohort = cls.from_arrays(
            list(stays) if stays.laid_out_bytes <= _LAID_OUT_BYTES else stays,
            labels,
            splits=splits,
            seed=seed,
            channel_names=[*variables, *(f"mask->{name}" for name in variables)],
            continuous={v: (i, len(variables) + i) for i, v in enumerate(variables)},
            demographics={k: lowered.index(k) for k in ("age", "sex") if k in lowered},
            source={
                "variables": variables,
                "step": step,
                "reading": READING,
                "usual": usual,
            },
            **description,
        )
        # A stay at the limit of steps can be one step longer in that reading.
        with contextlib.suppress(InputError):
            first = read_stays(table, step, reading=FIRST_READING)
            cohort.first_read = [
                first[i] for i in _split_rows(len(first), splits, seed)
            ]
        return cohort

    def fingerprint(self) -> str:
        """A digest of the data, so that a run never resumes on other data."""
        roles = self.label_names, self.continuous, self.mask_channels
        digest = hashlib.sha256(repr((*roles, self.primary_label)).encode())
        for series, labels in (self.train, self.validation, self.test):
            arrays: Iterable[np.ndarray] = series
            if isinstance(series, TableStays) and self.reading > FIRST_READING:
                arrays = map(series.digest, range(len(series)))
            for array in itertools.chain([labels], arrays):
                digest.update(repr(array.shape).encode() + array.tobytes())
        return digest.hexdigest()[:16]

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "simulated": self.simulated,
            "stays": {split: len(getattr(self, split).labels) for split in SPLITS},
            "channels": len(self.channel_names),
            "primary_label": self.primary_label,
        }

    def __repr__(self) -> str:
        stays = " + ".join(map(str, self.describe()["stays"].values()))
        sizes = f"{len(self.channel_names)} channels, {len(self.label_names)} labels"
        return f"<Cohort {self.name}: {stays} stays, {sizes}>"


def _split_rows(
    stays: int, splits: Sequence[str] | None, seed: int
) -> list[np.ndarray]:
    if splits is None:
        held_out = max(1, round(0.15 * stays))
        place = np.random.default_rng(seed).permutation(stays)
        which = np.array(SPLITS)[np.maximum(2 - place // held_out, 0)]
    else:
        which = np.asarray(splits, dtype=str)
    if which.shape != (stays,) or not np.isin(which, SPLITS).all():
        raise InputError(
            f"`splits` must give one of {SPLITS} for each of {stays} stays. "
            f"Received: {which.size} values, among them {np.unique(which)[:5]}"
        )
    return [np.flatnonzero(which == split) for split in SPLITS]


def _checked_split(
    name: str,
    series: Any,
    labels: Any,
    channels: int | None = None,
    width: int | None = None,
) -> Split:
    series = checked_series(series, f"{name} stay", channels)
    if not series:
        raise InputError(f"There are no {name} stays.")
    try:
        if isinstance(labels, pd.DataFrame | pd.Series):
            labels = labels.astype("Float32").to_numpy("float32", na_value=np.nan)
        labels = np.asarray(labels, "float32")
    except (TypeError, ValueError) as error:
        raise InputError(f"The {name} labels must be numbers: {error}") from None
    labels = labels[:, None] if labels.ndim == 1 else labels
    if labels.ndim != 2 or labels.shape != (len(series), width or labels.shape[1] or 1):
        raise InputError(
            f"The {name} labels must be [{len(series)} stays, {width or 'labels'}]. "
            f"Received: shape {labels.shape}"
        )
    labels = np.where(np.isnan(labels), np.float32(-1), labels)
    if len(wrong := np.argwhere(~np.isin(labels, (-1, 0, 1)))):
        stay, label = wrong[0]
        raise InputError(
            "Labels must be 1, 0, or -1 or NaN for unknown. Received: "
            f"{labels[stay, label]:g} for label {label} of {name} stay {stay}"
        )
    if (labels < 0).all():
        raise InputError(f"None of the {name} labels is known.")
    return Split(series, labels)


def _names(kind: str, names: Sequence[str] | None, count: int) -> list[str]:
    if names is None:
        return [f"{kind} {i}" for i in range(count)]
    names = [str(name) for name in names]
    if len(names) != count or len(set(names)) != count:
        raise InputError(
            f"`{kind}_names` must be {count} different names. Received: {names}"
        )
    return names
