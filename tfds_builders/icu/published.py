"""Compares a build from the full database with the published counts."""

from collections.abc import Mapping
from typing import NamedTuple

from tfds_builders.account import Account
from tfds_builders.icu.benchmarks import Benchmark


class Counts(NamedTuple):
    """The counts of one `version`, which may not be the one that most people have."""

    version: str
    is_latest: bool
    rows: Mapping[str, int]
    train_and_validation: int
    test: int


_MIMIC3_ROWS = {
    "PATIENTS": 46_520,
    "ADMISSIONS": 58_976,
    "ICUSTAYS": 61_532,
    "DIAGNOSES_ICD": 651_047,
    "CHARTEVENTS": 330_712_483,
    "LABEVENTS": 27_854_055,
}
_MIMIC4_ROWS = {"CHARTEVENTS": 329_499_788, "LABEVENTS": 122_103_667}
COUNTS = {
    "mimic3_phenotyping": Counts("1.4", True, _MIMIC3_ROWS, 35_621, 6_281),
    "mimic3_mortality": Counts("1.4", True, _MIMIC3_ROWS, 17_903, 3_236),
    "mimic4_phenotyping": Counts("1.0", False, _MIMIC4_ROWS, 42_628 + 4_802, 11_914),
    "mimic4_mortality": Counts("1.0", False, _MIMIC4_ROWS, 18_845 + 2_138, 5_243),
}


def compare(account: Account, benchmark: Benchmark) -> None:
    """Adds the comparison to `account`, if the source is about as large as that."""
    counts = COUNTS[benchmark.name]
    size, full = account.rows["ICUSTAYS"], counts.rows.get("ICUSTAYS")
    if not (size and full):
        size, full = account.splits.total(), counts.train_and_validation + counts.test
    if size < 0.9 * full:
        return
    tables = {
        f"{name} rows": (account.rows[name], rows)
        for name, rows in counts.rows.items()
        if name in account.rows
    }
    developed = account.splits["train"] + account.splits["validation"]
    stays = {
        "train and validation stays": (developed, counts.train_and_validation),
        "test stays": (account.splits["test"], counts.test),
    }
    account.published = {
        name: {"here": here, "published": published}
        for name, (here, published) in (tables | stays).items()
    }
    if not counts.is_latest and all(here != there for here, there in tables.values()):
        account.notes.append(
            f"The published counts are of version {counts.version}; others differ."
        )
        return
    # `clean` has other rules, so its stays may rightly differ.
    binding = tables if benchmark.clean else tables | stays
    if differing := [name for name, (here, there) in binding.items() if here != there]:
        account.warn(
            f"These counts differ from the published ones: {', '.join(differing)}. "
            f"Check that the files are complete, and of version {counts.version}."
        )
