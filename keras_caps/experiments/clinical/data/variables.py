"""Decides which variable each code of the events is, and which variables are kept."""

import collections
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.data.events import Code, Events
from keras_caps.experiments.clinical.data.rules import Rules
from keras_caps.experiments.clinical.data.splitting import SMALLEST_GROUP
from keras_caps.experiments.runs.errors import InputError, listed

MAX_CATEGORIES = 100
# The category of an event that has no value, such as `intubated=recorded`.
RECORDED = "recorded"
_TOO_RARE = f"in fewer than {SMALLEST_GROUP} patients"
# A number with a bound before it or a unit after it. 1,250 has two readings.
_QUANTITY = re.compile(
    r"[<>≤≥=~ ]*(?![+-]?[1-9]\d{0,2},\d{3}(?!\d))([+-]?(?:\d+(?:[.,]\d+)?|\.\d+))"
    r" ?((?:[^\W\d]|[°%]|/\D).{0,15})?"
)
# A laboratory marks a high or a low result like this, and it is no unit.
_FLAGS = ("H", "L", "HH", "LL")


def spelling_key(name: str) -> str:
    """What is left of a name without its case, spacing and final dots."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".\0").split())


def spelled_alike(names: Iterable[str]) -> list[str]:
    """Those that differ from another only in case, spacing or the like."""
    spellings = collections.defaultdict(list)
    for name in names:
        spellings[spelling_key(name)].append(name)
    return [name for same in spellings.values() if same[1:] for name in same]


def _quantity(code: Code) -> tuple[float, str] | None:
    """The number and the unit of a text such as `<0.01` or `36.5 °C`."""
    if not (
        match := _QUANTITY.fullmatch(unicodedata.normalize("NFKC", code.text or ""))
    ):
        return None
    unit = match[2] if match[2] and match[2] not in _FLAGS else code.unit
    return float(match[1].replace(",", ".")), unit


def are_events(codes: Sequence[Code], rules: Rules) -> np.ndarray:
    """Marks the codes with a value, and those of a variable that never has one."""
    valued = {code.variable for code in codes if code.text != ""}
    known = set(rules.source.get("variables", ()))

    def is_event(code: Code) -> bool:
        # In MEDS, a code without a value is an event like any other.
        if code.text != "" or rules.history:
            return True
        if rules.source:
            return f"{code.variable}={RECORDED}" in known
        return not rules.is_earlier and code.variable not in valued

    return np.array(list(map(is_event, codes)), bool)


class Vocabulary:
    """Gives each code a variable's name. A category is named `variable=category`.

    Args:
        codes: The codes of the events.
        counts: How many of the events that may be read have each.
        rules: With a model's `source` among them, its variables are the only ones.

    Attributes:
        names: The variables that are kept, in the order of their channels.
        words: By variable, the events whose words among numbers are left out.
    """

    def __init__(self, codes: Sequence[Code], counts: np.ndarray, rules: Rules) -> None:
        self._codes, self._counts, self._rules = codes, counts, rules
        self._name_of: dict[int, str] = {}
        # The value of each code that has no plain number.
        self._values = np.full(len(codes), np.nan)
        # By name: the variable as the table calls it, and a number's unit.
        self.inputs: dict[str, str] = {}
        self._units: dict[str, str] = {}
        self._categories: set[str] = set()
        self.words = collections.Counter[str]()
        self._known = dict.fromkeys(rules.source.get("variables", ()))
        self._known_spellings = {spelling_key(name): name for name in self._known}
        self._known_units = {
            (variable, spelling_key(unit)): name
            for name, (variable, unit) in rules.source.get("units", {}).items()
        }
        by_variable = collections.defaultdict(list)
        for number in np.flatnonzero(counts).tolist():
            by_variable[codes[number].variable].append(number)
        for variable, numbers in by_variable.items():
            self._name(variable, numbers)
        self.keep(list(self._known) or sorted(self.inputs))

    def keep(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self._channels = np.full(len(self._codes), -1)
        found = pd.Index(self.names, dtype=object).get_indexer(
            [*self._name_of.values()]
        )
        self._channels[list(self._name_of)] = found

    def channels(self, events: Events) -> np.ndarray:
        """Each event's place among `names`, or -1 if it is left out."""
        return self._channels[events.code]

    def translated(self, parts: Iterable[Events]) -> Iterator[Events]:
        """The events that are kept, with their channel in place of their code."""
        for events in parts:
            value = events.value
            if (has_none := np.isnan(value)).any():
                value = np.where(has_none, self._values[events.code], value)
            events = events._replace(code=self.channels(events), value=value)
            yield events.where(events.code >= 0)

    def _name(self, variable: str, numbers: list[int]) -> None:
        codes, counts, rules = self._codes, self._counts, self._rules
        units = {i: codes[i].unit for i in numbers if codes[i].text is None}
        if not rules.is_earlier:
            units |= self._read_quantities(variable, numbers, has_numbers=bool(units))
        for number, name in self._unit_names(variable, units).items():
            self._name_of[number], self.inputs[name] = name, variable

        words = [i for i in numbers if i not in units and codes[i].text]
        if rules.source:
            is_numeric = variable in self._known or any(
                self._name_of[i] in self._known for i in units
            )
        else:
            is_numeric = counts[list(units)].sum() >= counts[words].sum()
            is_numeric &= not rules.is_earlier
        # A category is spelled as the model has it, or else as most of its rows do.
        others = sorted(
            set(numbers) - set(units), key=lambda i: (-counts[i], codes[i].text)
        )
        spellings = collections.ChainMap[str, str]({}, self._known_spellings)
        for number in others:
            name = f"{variable}={codes[number].text or RECORDED}"
            if not rules.is_earlier:
                name = spellings.setdefault(spelling_key(name), name)
            if is_numeric and codes[number].text and name not in self._known:
                self.words[variable] += int(counts[number])
            else:
                self._name_of[number], self.inputs[name] = name, variable
                self._values[number] = 1
                self._categories.add(name)

    def _read_quantities(
        self, variable: str, numbers: list[int], *, has_numbers: bool
    ) -> dict[int, str]:
        """Finds the texts that are numbers, and gives their units."""
        found = {
            i: quantity
            for i in numbers
            if f"{variable}={self._codes[i].text}" not in self._known
            and (quantity := _quantity(self._codes[i]))
        }
        # "4 Spontaneously" is an answer, since its words go with no other number.
        different = collections.Counter(unit for _, unit in set(found.values()))
        is_numeric = has_numbers or variable in self._known
        is_numeric |= any(variable == name for name, _ in self._known_units)
        units = {}
        for number, (value, unit) in found.items():
            if is_numeric or unit == self._codes[number].unit or different[unit] > 1:
                self._values[number], units[number] = value, unit
        return units

    def _unit_names(self, variable: str, units: dict[int, str]) -> dict[int, str]:
        """Names each code's variable. With several units, each has its own."""
        spelled = {spelling_key(unit): unit for unit in sorted(units.values())[::-1]}
        events = collections.Counter[str]()
        for number, unit in units.items():
            events[spelling_key(unit)] += int(self._counts[number])
        stated = [key for key in spelled if key]
        # Where most rows state the one unit, the rest have only left it blank.
        is_one = len(stated) == 1 and events[stated[0]] > events[""]
        is_one &= not any(variable == name for name, _ in self._known_units)
        names = {}
        for key, unit in spelled.items():
            plain = variable if is_one or not key else f"{variable} [{unit}]"
            names[key] = self._known_units.get((variable, key), plain)
            if key:
                self._units[names[key]] = unit
        return {number: names[spelling_key(unit)] for number, unit in units.items()}

    def select(
        self,
        parts: Iterable[Events],
        patients: np.ndarray,
        is_training: np.ndarray,
        covariates: Sequence[str],
    ) -> pd.DataFrame:
        """Keeps the variables that a new model reads, and lists the others.

        Args:
            parts: The events that may be read.
            patients: Each stay's patient, numbered from 0.
            is_training: Marks the stays that may decide which variables are common.
            covariates: Variables that are kept without being chosen or named.
        """
        rules, found = self._rules, self._tally(parts, patients, is_training)
        cause = pd.Series("", found.index, object)
        # A cohort this small can be looked at, but `check_learnable` refuses it.
        if not rules.is_earlier and found.attrs["patients"] >= SMALLEST_GROUP:
            cause[found["patients"] < SMALLEST_GROUP] = _TOO_RARE
        inputs = found.index.map(self.inputs)
        is_optional = ~inputs.isin(["age", "sex"] if rules.history else covariates)
        if isinstance(rules.variables, int):
            most = self._commonest(found[(cause == "") & is_optional], rules.variables)
            is_spare = (cause == "") & is_optional & ~found.index.isin(most)
            cause[is_spare] = f"not among the {rules.variables} that were chosen"
        elif rules.variables is not None:
            there = {*found.index, *inputs}
            if absent := [name for name in rules.variables if name not in there]:
                raise InputError(
                    f"The events have no {listed(absent)} by the time of prediction, "
                    "which `variables` names."
                )
            is_named = found.index.isin(rules.variables) | inputs.isin(rules.variables)
            cause[~is_named & is_optional] = "not named"
        self.keep(list(found.index[cause == ""]))
        self._refuse_doubtful()
        return self._listed(found.assign(cause=cause)[cause != ""])

    def _tally(
        self, parts: Iterable[Events], patients: np.ndarray, is_training: np.ndarray
    ) -> pd.DataFrame:
        """A row for each variable, on who has it and whether it is a measurement."""
        width, pairs = len(self.names), [np.empty(0, int)]
        low, high = np.full(width, np.inf), np.full(width, -np.inf)
        for events in self.translated(parts):
            pairs.append(pd.unique(events.stay.astype(int) * width + events.code))
            if sum(map(len, pairs[1:])) > len(pairs[0]):
                pairs = [pd.unique(np.concatenate(pairs))]
            np.minimum.at(low, events.code, events.value)
            np.maximum.at(high, events.code, events.value)
        stay, channel = np.divmod(pd.unique(np.concatenate(pairs)), max(width, 1))
        of_patients = pd.unique(patients[stay] * width + channel) % max(width, 1)
        columns = {
            "stays": np.bincount(channel, minlength=width),
            "training": np.bincount(channel[is_training[stay]], minlength=width),
            "patients": np.bincount(of_patients, minlength=width),
            "is_measurement": (low < high) & ((low != 0) | (high != 1)),
        }
        found = pd.DataFrame(columns, pd.Index(self.names, dtype=object))
        found = found[found["stays"] > 0]
        found.attrs["patients"] = len(np.unique(patients[stay]))
        return found

    def _commonest(self, found: pd.DataFrame, count: int) -> pd.Index:
        found = found[found["training"] > 0]
        found = found.sort_values("training", ascending=False, kind="stable")
        if self._rules.is_earlier:
            return found.index[:count]
        # Routine notes, such as a locked bed, are commoner than most laboratory tests.
        measurements = found.index[found["is_measurement"]]
        others = found.index[~found["is_measurement"]]
        others = others[: max(count // 4, count - len(measurements))]
        return measurements[: count - len(others)].append(others)

    def _listed(self, dropped: pd.DataFrame) -> pd.DataFrame:
        """Lists a variable's rare texts in one row, since they may be notes."""
        is_text = dropped.index.isin(self._categories) & (dropped["cause"] == _TOO_RARE)
        names = [
            f"{self.inputs[name]}=..." if hidden else name
            for name, hidden in zip(dropped.index, is_text, strict=True)
        ]
        table = dropped.assign(variable=pd.array(names, object))
        table = table.groupby(["variable", "cause"], as_index=False)["stays"].max()
        table = table.sort_values("stays", ascending=False, kind="stable")
        return table[["variable", "stays", "cause"]].reset_index(drop=True)

    def _refuse_doubtful(self) -> None:
        if self._rules.history:
            return
        for variable, names in self._by_input(self._categories).items():
            if len(names) > MAX_CATEGORIES:
                raise InputError(
                    f"{variable!r} has over {MAX_CATEGORIES} categories, which is the "
                    "limit. Merge some, or leave the variable out."
                )
        numbers = self._by_input(self.inputs.keys() - self._categories)
        units = {frozenset(map(self._units.get, names)) for names in numbers.values()}
        shared = sorted(filter(None, units.pop())) if len(units) == 1 else []
        if len(numbers) > 1 and len(shared) > 1 and "unit" not in self._rules.columns:
            raise InputError(
                f"Every variable has the units {listed(shared)}, so these may be "
                "wards. Say in `columns` that no column has units (--columns unit=), "
                "or which one has (--columns unit=NAME)."
            )
        alike = spelled_alike(sorted(set(self.inputs.values())))
        if alike and not self._rules.is_earlier and self._rules.variables is None:
            raise InputError(
                f"{listed(alike)} may be one variable. Give it one spelling, or if "
                "they differ, list the `variables` to read (--variables NAME ...)."
            )

    def _by_input(self, among: set[str]) -> dict[str, list[str]]:
        found = collections.defaultdict(list)
        for name in filter(among.__contains__, self.names):
            found[self.inputs[name]].append(name)
        return dict(sorted(found.items()))

    def unknown(self) -> tuple[list[str], list[str]]:
        """The names that a model lacks, and those of them that look like mistakes.

        A new category is no mistake. Nor is a new variable if the model's training
        left some out, unless it is another spelling or unit of one that is missing.
        """
        source = self._rules.source
        unknown = [name for name in self.inputs if name not in self._known]
        present = {self.inputs[name] for name in self._known if name in self.inputs}
        inputs = set(
            source.get("inputs", [*self._known, *source.get("categories", ())])
        )
        missing = set(map(spelling_key, inputs - present))

        def is_mistake(name: str) -> bool:
            if self.inputs[name] in present or (
                name in self._categories and self.inputs[name] in inputs
            ):
                return False
            return (
                not source.get("left_out") or spelling_key(self.inputs[name]) in missing
            )

        return unknown, [] if self._rules.history else list(filter(is_mistake, unknown))

    def has_name(self, names: Sequence[str], events: Events) -> np.ndarray:
        wanted = set(names)
        return np.isin(
            events.code, [i for i, n in self._name_of.items() if n in wanted]
        )

    def as_source(self) -> dict[str, Any]:
        """What a model keeps, to name the codes of new stays alike."""
        categories = {} if self._rules.history else self._by_input(self._categories)
        units = {
            n: [self.inputs[n], self._units[n]] for n in self.names if n in self._units
        }
        further = {
            "inputs": sorted({self.inputs[name] for name in self.names}),
            "categories": categories,
            "units": units,
            "left_out": len(self.names) < len(self.inputs),
        }
        return {"variables": self.names} | {k: v for k, v in further.items() if v}
