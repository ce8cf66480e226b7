"""Reads dates as databases, exports and spreadsheets write them."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_PATTERN = (
    r"(?i)^(?P<first>\d{1,4})[-/. ](?P<second>\d{1,2}|[a-z]{3})[-/. ](?P<third>\d{1,4})"
    r"(?:(?:T|,? +)(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<sec>\d\d)(?:[.,]\d+)?)?"
    r" ?(?P<half>[AP]M)?)?"
    r" ?(?:Z|UTC|GMT|[+-]00(?::?00)?)?$"
)
_MONTHS = pa.array(
    ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
)


@dataclasses.dataclass
class Dates:
    """The parts of each text, before it is known whether day or month comes first."""

    matched: np.ndarray
    year_first: np.ndarray
    short_year: np.ndarray
    named_month: np.ndarray
    first: np.ndarray
    second: np.ndarray
    third: np.ndarray
    clock: np.ndarray  # Seconds since midnight; negative if impossible.
    has_clock: np.ndarray

    @classmethod
    def split(cls, text: pa.Array) -> "Dates":
        parts = pc.extract_regex(text, _PATTERN)

        def part(name: str) -> pa.Array:
            return pc.struct_field(parts, name).fill_null("")

        def number(name: str) -> np.ndarray:
            digits = pc.if_else(pc.ascii_is_decimal(part(name)), part(name), "0")
            return digits.cast(pa.int64()).to_numpy()

        def has_four_digits(name: str) -> np.ndarray:
            return pc.binary_length(part(name)).to_numpy() == 4

        month = pc.index_in(pc.ascii_lower(part("second")), _MONTHS)
        month = month.fill_null(-1).to_numpy() + 1
        half = pc.index_in(pc.ascii_lower(part("half")), pa.array(["am", "pm"]))
        half = half.fill_null(-1).to_numpy()
        hour, minute, second = number("hour"), number("minute"), number("sec")
        possible = (hour < np.where(half < 0, 24, 13)) & (minute < 60) & (second < 60)
        hour = np.where(half < 0, hour, hour % 12 + 12 * half)
        matched = parts.is_valid().to_numpy(zero_copy_only=False)
        return cls(
            matched=matched,
            year_first=has_four_digits("first"),
            short_year=matched & ~has_four_digits("first") & ~has_four_digits("third"),
            named_month=month > 0,
            first=number("first"),
            second=number("second") + month,
            third=number("third"),
            clock=np.where(possible, hour * 3600 + minute * 60 + second, -1),
            has_clock=pc.binary_length(part("hour")).to_numpy() > 0,
        )

    @property
    def needs_order(self) -> np.ndarray:
        """Marks dates such as 1/2/2150, which do not say which part is the day."""
        told = self.year_first | self.named_month | (self.first == self.second)
        return self.matched & ~told

    def day_comes_first(self) -> bool | None:
        """Gives the order that the first telling date shows, if there is one."""
        telling = self.needs_order & ((self.first > 12) != (self.second > 12))
        return bool(self.first[telling][0] > 12) if telling.any() else None

    def seconds(self, day_first: bool) -> np.ndarray:
        """Gives `datetime64[s]`, with NaT for whatever is no date."""
        month_first = self.needs_order & (not day_first)
        year = np.where(self.year_first, self.first, self.third)
        month = np.where(month_first, self.first, self.second)
        day = np.select(
            [self.year_first, month_first], [self.third, self.second], self.first
        )
        months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
        days = months.astype("datetime64[D]") + (day - 1)
        valid = self.matched & (month >= 1) & (month <= 12) & (self.clock >= 0)
        valid &= days.astype("datetime64[M]") == months
        moments = days.astype("datetime64[s]") + self.clock
        return np.where(valid, moments, np.datetime64("NaT", "s"))
