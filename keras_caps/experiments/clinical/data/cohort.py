"""Labelled stays in three splits, with the names and roles of their channels."""

import contextlib
import copy
import hashlib
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.data import meds, own_tables, splitting
from keras_caps.experiments.clinical.data.label_kinds import LabelKinds
from keras_caps.experiments.clinical.data.label_tables import LabelTable
from keras_caps.experiments.clinical.data.splitting import SPLITS as SPLITS
from keras_caps.experiments.clinical.data.table_files import FrameOrPath, name_of
from keras_caps.experiments.clinical.data.table_stays import (
    FIRST_READING,
    READING,
    TableStays,
    read_stays,
)
from keras_caps.experiments.clinical.data.windows import (
    channel_count,
    checked_series,
    pick,
)
from keras_caps.experiments.runs.errors import InputError

# Beyond this, a table's stays are laid out one at a time, as they are asked for.
_LAID_OUT_BYTES = 256 << 20


class Split(NamedTuple):
    series: Sequence[np.ndarray]  # each [steps, channels]
    labels: np.ndarray  # [stays, labels]: 1, 0, or -1 for unknown; a number, or NaN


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
        kinds: Maps a label that is not yes or no to `"number"`, or to `"class"` if
            its classes are labels of their own, named `label=class`.

    Attributes:
        stays: A row for each stay, in the order of the splits, with its `split`. For a
            table it is indexed by id, and has the `patient` if the labels do.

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
        kinds: Mapping[str, str] | None = None,
    ) -> None:
        numbers = _number_columns(label_names, kinds)
        self.train = _checked_split("train", *train, numbers)
        shape = channel_count(self.train.series), self.train.labels.shape[1]
        self.validation = _checked_split("validation", *validation, numbers, *shape)
        self.test = _checked_split("test", *test, numbers, *shape)
        sizes = [len(getattr(self, split).labels) for split in SPLITS]
        self.stays = pd.DataFrame({"split": np.repeat(SPLITS, sizes)})
        self.has_own_splits = True
        # What reading the data left out, by cause.
        self.account: dict[str, int] = {}
        self.name = name
        self.channel_names = _names("channel", channel_names, shape[0])
        self.label_names = _names("label", label_names, shape[1])
        self.kinds = LabelKinds(self.label_names, kinds)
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
        numbers = _number_columns(*map(description.get, ("label_names", "kinds")))
        series, labels = _checked_split("given", series, labels, numbers)
        if splits is None:
            which = splitting.split_of(pd.DataFrame(index=range(len(series))), seed)
        else:
            which = splitting.checked_splits(splits, len(series))
        rows = [np.flatnonzero(which == split) for split in SPLITS]
        parts = [(pick(series, part), labels[part]) for part in rows]
        cohort = cls(*parts, **description)
        cohort.has_own_splits = splits is not None
        return cohort

    @classmethod
    def from_table(
        cls,
        events: FrameOrPath,
        labels: FrameOrPath,
        *,
        step: float = 1.0,
        seed: int = 0,
        window: float | None = None,
        kinds: Mapping[str, str] | None = None,
        subgroups: Sequence[str] = (),
        drop_unmatched: bool = False,
        **description: Any,
    ) -> Self:
        """Builds a cohort from a table of measurements and a table of labels.

        Each is a data frame, or the path of a CSV or Parquet file.

        Args:
            events: The columns `id`, `time`, `variable` and `value`. Times are
                hours, durations or timestamps, and empty for a value that holds for
                the whole stay. A value is a number or a category.
            labels: An `id` column or index, and a column for each label. A column
                `patient` keeps a patient's stays in one split, `prediction_time`
                keeps later events out, and `split` is as `from_arrays` takes it.
            step: The hours in one step of the series.
            seed: Deals the patients into splits, if there is no `split` column.
            window: Read only this many hours from each stay's first event.
            kinds: Maps a column of the labels to `"yes-no"`, `"class"`, `"number"` or
                `"ignore"`, where its cells leave that open.
            subgroups: Columns of the labels that a report gives scores by.
            drop_unmatched: Leave out the stays that are in only one of the tables,
                with a warning, and do not refuse them.
            **description: `name`, `primary_label` or `simulated`.
        """
        label_table = LabelTable(labels, subgroups)
        own, source = own_tables.for_training(
            events, label_table, step, window, drop_unmatched
        )
        stays, variables = own.stays, own.stays.variables
        values, found = label_table.labels(own.ids, kinds or {})
        facts = label_table.facts.loc[own.ids]
        facts = facts.assign(split=splitting.split_of(facts, seed))
        description.setdefault("label_names", found.names)
        description.setdefault("name", name_of(events, labels))
        cohort = cls.from_arrays(
            list(stays) if stays.laid_out_bytes <= _LAID_OUT_BYTES else stays,
            values,
            splits=facts["split"],
            kinds=found.kinds,
            channel_names=[*variables, *(f"mask->{name}" for name in variables)],
            continuous={v: (i, len(variables) + i) for i, v in enumerate(variables)},
            demographics=stays.demographics,
            source=source,
            **description,
        )
        rows = [np.flatnonzero(facts["split"] == split) for split in SPLITS]
        cohort.stays, cohort.account = facts.iloc[np.concatenate(rows)], own.account
        cohort.has_own_splits = "split" in label_table.facts
        # Version 0.1 read only data frames, and all of their events.
        if not (own.table.is_file or window or label_table.until):
            # A stay at the limit of steps can be one step longer in that reading.
            with contextlib.suppress(InputError):
                first = read_stays(own.table, step, reading=FIRST_READING)
                cohort.first_read = [first[part] for part in rows]
        return cohort

    @classmethod
    def from_meds(
        cls,
        folder: str | os.PathLike[str],
        labels: str | os.PathLike[str] | None = None,
        *,
        history: float = meds.HISTORY_HOURS,
        variables: int = meds.VARIABLES,
        **options: Any,
    ) -> Self:
        """Builds a cohort from a folder in the MEDS format, with a stay for each label.

        Args:
            folder: The folder that holds `data/` and `metadata/`.
            labels: A file or folder of MEDS labels, or the name of one under
                `labels/`. By default, the only one there.
            history: How many hours before the prediction time are read.
            variables: How many codes to keep: those that most training stays have.
            **options: As for `from_table`.
        """
        found = meds.read_meds(folder, labels, history=history, variables=variables)
        options["kinds"] = found.kinds | (options.get("kinds") or {})
        options.setdefault("name", name_of(folder, labels))
        cohort = cls.from_table(found.events, found.labels, **options)
        cohort.source |= {"history": history, "task": next(iter(cohort.kinds.columns))}
        cohort.account = found.account | cohort.account
        return cohort

    def with_reading(self, reading: int) -> Self:
        """The same stays, read by the rules of an earlier release."""
        if reading >= self.reading:
            return self
        earlier = copy.copy(self)
        earlier.reading = FIRST_READING
        earlier.source = {k: v for k, v in self.source.items() if k != "reading"}
        for split, series in zip(SPLITS, self.first_read, strict=False):
            setattr(earlier, split, Split(series, getattr(self, split).labels))
        return earlier

    def fingerprint(self) -> str:
        """A digest of the data, so that a run never resumes on other data."""
        roles = self.label_names, self.continuous, self.mask_channels
        digest = hashlib.sha256(repr((*roles, self.primary_label)).encode())
        if self.kinds.kinds:
            digest.update(repr(self.kinds.kinds).encode())
        if "patient" in self.stays:
            digest.update(splitting.patient_numbers(self.stays).tobytes())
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


def _number_columns(names: Any, kinds: Mapping[str, str] | None) -> list[int]:
    return LabelKinds([] if names is None else list(map(str, names)), kinds).numbers


def _checked_split(
    name: str,
    series: Any,
    labels: Any,
    numbers: Sequence[int],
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
    is_number = np.isin(range(labels.shape[1]), numbers)
    labels = np.where(np.isnan(labels) & ~is_number, np.float32(-1), labels)
    is_wrong = np.where(is_number, np.isinf(labels), ~np.isin(labels, (-1, 0, 1)))
    if len(wrong := np.argwhere(is_wrong)):
        stay, label = wrong[0]
        raise InputError(
            "Labels must be 1, 0, or -1 or NaN for unknown. Received: "
            f"{labels[stay, label]:g} for label {label} of {name} stay {stay}"
        )
    if np.where(is_number, np.isnan(labels), labels < 0).all():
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
