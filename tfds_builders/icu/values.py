"""The benchmark's rules for one charted value, and what `clean` changes in them."""

import enum
import re
from pathlib import Path

from tfds_builders.account import Account
from tfds_builders.icu import variables as v
from tfds_builders.icu.channels import Channels
from tfds_builders.icu.variables import Variable
from tfds_builders.reading.rows import MISSING


class Dropped(enum.Enum):
    MISSING = "dropped: no value"
    BY_RULE = "dropped: text that the benchmark's rules drop"
    UNREADABLE = "dropped: a value that would crash the benchmark"
    IMPOSSIBLE = "dropped: physiologically impossible"


_FLOAT32_MAX = 3.4e38
_KG_PER_POUND = 0.453592
_FAHRENHEIT_ITEMS = (678, 679, 3654, 223761)
_PLAIN_DECIMAL = re.compile(r"\d+\.?\d*|\.\d+", re.ASCII)
_PRESSURE_PAIR = re.compile(r"(\d+)/(\d+)", re.ASCII)
_REFILL = {"Normal <3 secs": 0, "Brisk": 0, "Abnormal >3 secs": 1, "Delayed": 1}


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if abs(number) < _FLOAT32_MAX else None


def _category(variable: Variable, text: str, channels: Channels) -> float | Dropped:
    positions = channels.positions[variable]
    if text in positions:
        return positions[text]
    # Exports rewrite numbers: 15 as 15.0, or 0.0 as 0.
    if (number := _number(text)) is not None:
        for spelling, position in positions.items():
            if _number(spelling) == number:
                return position
    return Dropped.UNREADABLE


def _in_standard_unit(
    variable: Variable, number: float, item: int, unit: str, clean: bool
) -> float:
    if variable is v.INSPIRED_OXYGEN:
        is_fraction = number <= 1 if clean else "torr" in unit
        return number if is_fraction else number / 100
    if variable is v.SATURATION and number <= 1:
        return number * 100
    if variable is v.TEMPERATURE:
        labelled = "f" in unit or item in _FAHRENHEIT_ITEMS
        if number >= 79 or (clean and labelled):
            return ((number - 32) * 5) / 9
    if variable is v.WEIGHT:
        if "oz" in unit or item == 3582:
            return (number / 16) * _KG_PER_POUND
        if "lb" in unit or item in (3581, 226531):
            return number * _KG_PER_POUND
    if variable is v.HEIGHT and ("in" in unit or item == 1394):
        return round(number * 2.54)
    return number


def _checked(variable: Variable, number: float, clean: bool) -> float | Dropped:
    if abs(number) >= _FLOAT32_MAX:
        return Dropped.UNREADABLE
    # Charted values carry single-precision noise: 0.2 is 0.20000000298.
    low, high = variable.possible
    return (
        Dropped.IMPOSSIBLE if clean and not low <= round(number, 5) <= high else number
    )


def charted_value(
    item: int, text: str, unit: str, channels: Channels
) -> float | Dropped:
    """Reads the VALUE and VALUEUOM of an event."""
    variable = v.VARIABLES[v.VARIABLE_OF_ITEM[item]]
    if text in MISSING or text == r"\N":
        return Dropped.MISSING
    if variable is v.CAPILLARY_REFILL:
        return _REFILL.get(text, Dropped.BY_RULE)
    if variable.categories:
        return _category(variable, text, channels)
    if variable in (v.GLUCOSE, v.PH, v.SATURATION):
        if not _PLAIN_DECIMAL.fullmatch(text):
            return Dropped.BY_RULE
    elif variable in (v.SYSTOLIC, v.DIASTOLIC) and (
        pair := _PRESSURE_PAIR.fullmatch(text)
    ):
        text = pair[1 if variable is v.SYSTOLIC else 2]
    if (number := _number(text)) is None:
        return Dropped.UNREADABLE
    number = _in_standard_unit(variable, number, item, unit.lower(), channels.clean)
    return _checked(variable, number, channels.clean)


def stay_file_value(
    variable: Variable, text: str, channels: Channels
) -> float | Dropped:
    """Reads a cell of a stay file, which the benchmark has already converted."""
    if text in MISSING or text == r"\N":
        return Dropped.MISSING
    if variable.categories:
        return _category(variable, text, channels)
    if (number := _number(text)) is None:
        return Dropped.UNREADABLE
    if channels.clean and variable is v.INSPIRED_OXYGEN and number <= 0.01:
        number *= 100  # The benchmark divided a fraction by 100.
    return _checked(variable, number, channels.clean)


def warn_of_unreadable(where: Path, account: Account) -> None:
    if count := account.events[Dropped.UNREADABLE.value]:
        account.warn(
            f"{where}: values that are neither a plain number nor one of the "
            f"benchmark's categories were dropped: {count:,}."
        )


def warn_of_blanked_none(where: Path, account: Account) -> None:
    account.warn(
        f"{where}: eye opening is sometimes blank and never `None`. pandas reads that "
        "answer as missing unless it is given keep_default_na=False, so the patients "
        "who do not open their eyes have probably been lost."
    )
