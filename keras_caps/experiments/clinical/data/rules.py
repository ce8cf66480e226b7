"""The rules by which tables are read. A model keeps them, to read new stays alike."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from keras_caps.experiments.runs.errors import InputError, listed

# Each release's way of reading has a number, which its models and runs remember.
#
# Reading 2 is that of version 0.2. A series runs from the stay's first event to its
# last, and no stay is excluded for having ended. A date is its midnight, and columns
# of dates and units are not read. Every value without a time is static, a row without
# a value is dropped, and any text is a category. Rare variables are kept, every other
# column of the labels is an outcome, and a model holds plain quantiles.
#
# Reading 1 is that of version 0.1. It also counts hours from 0 and not from the first
# event, and carries no earlier value into the steps that the model reads.
FIRST_READING, READING = 1, 3

SECONDS_IN = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86_400}
ROLES = (
    *("id", "time", "date", "variable", "value", "unit"),
    *("label_id", "patient", "prediction_time", "end_time", "split"),
)


@dataclasses.dataclass(frozen=True)
class Rules:
    """`Cohort.from_table` and `Cohort.from_meds` describe the fields.

    Attributes:
        source: What a model keeps of its training tables, if the stays are for one.
        already_cut: Whether each stay's events end at its prediction time.
    """

    reading: int = READING
    step: float | None = None
    window: float | None = None
    history: float | None = None
    columns: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    variables: int | Sequence[str] | None = None
    time_unit: str | None = None
    encoding: str | None = None
    already_cut: bool = False
    source: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("step", "window"):
            if (hours := getattr(self, name)) is not None and not 0 < hours < np.inf:
                raise InputError(
                    f"`{name}` must be above 0 hours. Received: {name}={hours}"
                )
        if wrong := [role for role in self.columns if role not in ROLES]:
            raise InputError(
                f"`columns` maps a role to a column's name, and {listed(wrong)} is no "
                f"role. The roles are {', '.join(ROLES)}."
            )
        if self.time_unit not in (None, *SECONDS_IN):
            raise InputError(
                f"`time_unit` must be one of {', '.join(SECONDS_IN)}. "
                f"Received: time_unit={self.time_unit!r}"
            )

    @classmethod
    def of_model(
        cls,
        source: Mapping[str, Any],
        *,
        columns: Mapping[str, str | None] | None = None,
        time_unit: str | None = None,
        encoding: str | None = None,
        already_cut: bool = False,
    ) -> Self:
        """The rules that a model was trained with, for tables with these options."""
        if "variables" not in source:
            raise InputError(
                "This model was not trained from a table of events, so it cannot read "
                "one."
            )
        if (reading := source.get("reading", FIRST_READING)) > READING:
            raise InputError("This model was trained by a later version of keras-caps.")
        return cls(
            reading=reading,
            step=source["step"],
            window=source.get("window"),
            history=source.get("history"),
            columns=columns or {},
            time_unit=time_unit,
            encoding=encoding,
            already_cut=already_cut,
            source=source,
        )

    @property
    def is_earlier(self) -> bool:
        """Whether these are the rules of an earlier release, as described above."""
        return self.reading < READING

    @property
    def declared_unit(self) -> str | None:
        return self.time_unit or self.source.get("time_unit")

    @property
    def unit_seconds(self) -> int:
        """The length of one unit of the times that are plain numbers."""
        return SECONDS_IN[self.declared_unit or "hours"]

    def names_for(self, role: str) -> list[str]:
        """What the column with this role may be called, from the likeliest on."""
        declared = {**self.source.get("columns", {}), **self.columns}
        if role not in declared:
            return [role]
        return [name, role] if (name := declared[role]) else []

    def as_source(self) -> dict[str, Any]:
        """The part of a model's `source` that `of_model` reads."""
        kept = {
            "reading": self.reading if self.reading > FIRST_READING else None,
            "window": self.window,
            "history": self.history,
            "columns": dict(self.columns),
            "time_unit": self.time_unit,
        }
        return {name: value for name, value in kept.items() if value}


@contextlib.contextmanager
def as_input_errors() -> Iterator[None]:
    """Turns the error of the parser, which the datasets share, into the jobs' own."""
    from tfds_builders import DataError

    try:
        yield
    except DataError as error:
        raise InputError(str(error)) from None
