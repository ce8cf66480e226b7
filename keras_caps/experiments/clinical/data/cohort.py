"""Labelled stays in three splits, with the names and roles of their channels."""

import copy
import dataclasses
import functools
import hashlib
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.data import meds, own_tables, spans, splitting
from keras_caps.experiments.clinical.data.events import (
    FrameOrPath,
    Tables,
    name_of,
    read_tables,
)
from keras_caps.experiments.clinical.data.label_kinds import LabelKinds
from keras_caps.experiments.clinical.data.label_tables import LabelTable
from keras_caps.experiments.clinical.data.rules import (
    FIRST_READING,
    READING,
    Rules,
    as_input_errors,
)
from keras_caps.experiments.clinical.data.splitting import SMALLEST_GROUP
from keras_caps.experiments.clinical.data.splitting import SPLITS as SPLITS
from keras_caps.experiments.clinical.data.table_stays import TableStays
from keras_caps.experiments.clinical.data.windows import (
    channel_count,
    checked_series,
    pick,
)
from keras_caps.experiments.runs.errors import InputError, listed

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
            table or a dataset it is indexed by id, and has the `patient` if known.
        account: Counts of the stays and events that were left out, by cause.
        dropped_variables: A row for each `variable` of a table that was left out, with
            its `stays` and the `cause`.
        notes: What was inferred from a table, in sentences.
        steps: How many steps cover the span of a table's stays.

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
        self.account: dict[str, int] = {}
        self.dropped_variables = pd.DataFrame(columns=["variable", "stays", "cause"])
        self.notes: list[str] = []
        self.steps: int | None = None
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
        self.reading = READING
        # Reads the same source by the rules of another release.
        self.read_again: Callable[[int], Any] | None = None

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
        events: Tables,
        labels: FrameOrPath,
        *,
        window: float | None = None,
        step: float | None = None,
        columns: Mapping[str, str | None] | None = None,
        variables: Sequence[str] | None = None,
        time_unit: str | None = None,
        encoding: str | None = None,
        **options: Any,
    ) -> Self:
        """Builds a cohort from tables of measurements and a table of labels.

        A table is a data frame, an Arrow table, or the path of a CSV or Parquet file.
        A stay's series runs from its first event to its prediction time, and only the
        stays that are still at risk then are used.

        Args:
            events: A table, or a list of them. A long one has the columns `id`,
                `time`, `variable` and `value`, and may have `date` and `unit`. A wide
                one has `id`, `time` and a column for each variable. Times are numbers,
                durations or timestamps, and empty for a value that holds for the
                whole stay. A value is a number or a category.
            labels: An `id` column or index, and a column for each outcome. A column
                `patient` keeps a patient's stays in one split, `prediction_time`
                keeps later events out, `end_time` says when the stay ended, and
                `split` is as `from_arrays` takes it.
            window: Predict this many hours after each stay's first event.
            step: The hours in one step of the series. By default 1, or more if the
                stays would take over 200 steps.
            columns: Maps any of the names above to your own name for that column, or
                to None if no column has that role. `label_id` is the labels' `id`.
            variables: The variables, or columns of a wide table, to read; by default
                all.
            time_unit: That of times that are plain numbers: `"seconds"`, `"minutes"`,
                `"hours"` or `"days"`. By default hours, unless that is doubtful.
            encoding: That of the files' text, if it is not UTF-8.
            **options: Any of these, and `name`, `primary_label` or `simulated`.
                `outcomes`: the columns of the labels to predict; by default all that
                have no other role. `covariates`: those for the model to read; by
                default age and sex. `subgroups`: those that a report gives scores by.
                `existing_scores`: those with a score, such as SAPS, for a report to
                compare. `kinds`: maps an outcome to `"yes-no"`, `"class"`, `"number"`
                or `"ignore"`, where its cells leave that open. `seed`: deals the
                patients into splits. `drop_unmatched`: leave out the stays that are
                in only one of the tables, and do not refuse them. `verbose`: print
                what was inferred and left out, on standard error.
        """
        if isinstance(variables, int):
            raise InputError("For a table, `variables` must be a list of names.")
        rules = Rules(
            step=step,
            window=window,
            columns=columns or {},
            variables=_as_list(variables),
            time_unit=time_unit,
            encoding=encoding,
        )
        options.setdefault("name", name_of(events, labels))
        return cls._read(
            functools.partial(_open_tables, events, labels), rules, **options
        )

    @classmethod
    def from_meds(
        cls,
        folder: str | os.PathLike[str],
        labels: str | os.PathLike[str] | None = None,
        *,
        history: float = meds.HISTORY_HOURS,
        variables: int | Sequence[str] | None = None,
        window: float | None = None,
        step: float | None = None,
        encoding: str | None = None,
        **options: Any,
    ) -> Self:
        """Builds a cohort from a folder in the MEDS format, with a stay for each label.

        Args:
            folder: The folder that holds `data/` and `metadata/`.
            labels: A file or folder of MEDS labels, or the name of one under
                `labels/`. By default, the only one there.
            history: How many hours before the prediction time are read.
            variables: The codes to keep, or how many to choose: by default 200, of
                which three in four are the commonest measurements.
            window: As for `from_table`.
            step: Likewise.
            encoding: That of a CSV file of labels, if it is not UTF-8.
            **options: As for `from_table`.
        """
        rules = Rules(
            step=step,
            window=window,
            history=history,
            variables=variables if isinstance(variables, int) else _as_list(variables),
            encoding=encoding,
        )
        options.setdefault("name", name_of(folder, labels))
        return cls._read(
            functools.partial(meds.open_folder, folder, labels), rules, **options
        )

    @classmethod
    def _read(
        cls,
        open_source: Callable[..., own_tables.Source],
        rules: Rules,
        *,
        verbose: bool = True,
        **options: Any,
    ) -> Self:
        with as_input_errors():
            cohort = cls._assemble(open_source, rules, **options)
        cohort.read_again = functools.partial(
            _read_again, cls, open_source, rules, options
        )
        if verbose:
            print(*cohort._summary(), sep="\n", file=sys.stderr)
        return cohort

    @classmethod
    def _assemble(
        cls,
        open_source: Callable[..., own_tables.Source],
        rules: Rules,
        *,
        outcomes: Sequence[str] | None = None,
        covariates: Sequence[str] | None = None,
        subgroups: Sequence[str] = (),
        existing_scores: Sequence[str] = (),
        kinds: Mapping[str, str] | None = None,
        seed: int = 0,
        drop_unmatched: bool = False,
        **description: Any,
    ) -> Self:
        outcomes, covariates = _as_list(outcomes), _as_list(covariates)
        found = open_source(
            rules,
            subgroups=_as_list(subgroups or []),
            existing_scores=_as_list(existing_scores or []),
            declared=[*(outcomes or ()), *(covariates or ()), *(kinds or ())],
        )
        table = found.labels
        assert table is not None
        wanted, covariates = table.outcomes_and_covariates(
            outcomes, covariates, {**found.kinds, **(kinds or {})}, rules
        )
        stays, source, dropped = own_tables.for_training(
            found, list(wanted), covariates, drop_unmatched
        )
        series, variables = stays.series, stays.series.variables
        values, label_kinds = table.labels(stays.ids, wanted)
        facts = stays.facts.assign(split=splitting.split_of(stays.facts, seed))
        if "split" in table.facts:
            for split in sorted(set(facts["split"]) - set(stays.facts["split"])):
                stays.notes.append(f"The {split} split is drawn from the training one.")
        description.setdefault("label_names", label_kinds.names)
        cohort = cls.from_arrays(
            list(series) if series.laid_out_bytes <= _LAID_OUT_BYTES else series,
            values,
            splits=facts["split"],
            kinds=label_kinds.kinds,
            channel_names=[*variables, *(f"mask->{name}" for name in variables)],
            continuous={v: (i, len(variables) + i) for i, v in enumerate(variables)},
            demographics=series.demographics,
            source=source | ({"task": next(iter(wanted))} if rules.history else {}),
            **description,
        )
        rows = [np.flatnonzero(facts["split"] == split) for split in SPLITS]
        cohort.stays, cohort.account = facts.iloc[np.concatenate(rows)], stays.account
        cohort.has_own_splits = "split" in table.facts
        cohort.reading, cohort.notes = rules.reading, stays.notes
        cohort.dropped_variables = dropped
        if not rules.is_earlier:
            cohort.steps = spans.steps_to_read(series.lengths, series.step)
        return cohort

    def _summary(self) -> list[str]:
        kinds, dropped = self.kinds, list(self.dropped_variables["variable"])
        labels = ", ".join(
            f"{n} ({kinds.kinds.get(n, 'yes-no')})" for n in kinds.columns
        )
        lines = [*self.notes, f"Labels: {labels}", own_tables.left_out(self.account)]
        if categories := list(self.source.get("categories", ())):
            lines.append(f"Variables of categories: {listed(categories)}.")
        if dropped:
            lines.append(f"Variables left out, commonest first: {listed(dropped, 10)}.")
        return list(filter(None, lines))

    def with_reading(self, reading: int) -> Self:
        """The cohort as an earlier release read it, so that its run can resume."""
        if reading == self.reading:
            return self
        if self.read_again:
            return self.read_again(reading)
        earlier = copy.copy(self)
        earlier.reading = reading
        return earlier

    @property
    def carried(self) -> list[tuple[int, int]]:
        """The channels whose earlier values count in the steps that a model reads."""
        return list(self.continuous.values()) if self.reading > FIRST_READING else []

    @property
    def smallest_group(self) -> int:
        """The fewest patients that a number in a model of this cohort may describe."""
        return SMALLEST_GROUP if self.reading == READING else 1

    def check_learnable(self) -> None:
        """Refuses a cohort that no model could be learned from, or shared from."""
        labels, kinds = self.train.labels, self.kinds
        patients = splitting.patients_in(self.stays, "train")
        left_out = own_tables.left_out(self.account)
        if patients.max() + 1 < SMALLEST_GROUP:
            raise InputError(
                f"There are {patients.max() + 1} training patients, and a model of "
                f"fewer than {SMALLEST_GROUP} would describe them. {left_out}".strip()
            )
        has_case, has_other = (labels == 1).any(axis=0), (labels == 0).any(axis=0)
        for column in kinds.risks:
            if has_case[column] and not has_other[column]:
                raise InputError(
                    f"No training stay is a non-case of {kinds.names[column]!r}, so a "
                    "model would give everyone a risk near 1. Write 0 or no for a "
                    f"non-case: an empty cell and -1 mean unknown. {left_out}".strip()
                )
        for column in kinds.numbers:
            known = patients[~np.isnan(labels[:, column])]
            if len(np.unique(known)) < SMALLEST_GROUP:
                raise InputError(
                    f"Fewer than {SMALLEST_GROUP} training patients have a value of "
                    f"{kinds.names[column]!r}, so a model would give theirs away."
                )
        if not kinds.numbers and not has_case.any():
            raise InputError(
                f"No training stay is a case of {listed(kinds.names)}, so there is "
                f"nothing to learn. {left_out}".strip()
            )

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


def _open_tables(
    events: Tables, labels: FrameOrPath, rules: Rules, **roles: Any
) -> own_tables.Source:
    table = LabelTable(labels, rules, **roles)
    return own_tables.Source(
        functools.partial(read_tables, tables=events), table, rules
    )


def _read_again(
    cls: type[Cohort],
    open_source: Callable[..., own_tables.Source],
    rules: Rules,
    options: dict[str, Any],
    reading: int,
) -> Cohort:
    earlier = dataclasses.replace(rules, reading=reading)
    return cls._read(open_source, earlier, verbose=False, **options)


def _as_list(names: Any) -> Any:
    """One name is a list of one, and not of its letters."""
    return (
        names if names is None else [names] if isinstance(names, str) else list(names)
    )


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
