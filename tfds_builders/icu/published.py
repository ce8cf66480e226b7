"""Compares a build from the full database with the published counts."""

from collections.abc import Mapping
from typing import NamedTuple

from tfds_builders.account import Account
from tfds_builders.icu.benchmarks import Benchmark


class Counts(NamedTuple):
    """The counts of one version of a database."""

    version: str
    rows: Mapping[str, int]
    # By task, where they are published: the train and validation stays, and the test.
    stays: Mapping[str, tuple[int, int]] = {}


def _rows(*counts: int) -> dict[str, int]:
    tables = "PATIENTS", "ADMISSIONS", "ICUSTAYS", "DIAGNOSES_ICD"
    return dict(zip((*tables, "CHARTEVENTS", "LABEVENTS"), counts, strict=True))


# From version 2.1 on, MIMIC-IV's rows are those of validate.sql in MIT-LCP/mimic-code.
COUNTS = {
    "mimic3": [
        Counts(
            "1.4",
            _rows(46_520, 58_976, 61_532, 651_047, 330_712_483, 27_854_055),
            {"phenotyping": (35_621, 6_281), "mortality": (17_903, 3_236)},
        )
    ],
    "mimic4": [
        Counts(
            "1.0",
            {"CHARTEVENTS": 329_499_788, "LABEVENTS": 122_103_667},
            {"phenotyping": (47_430, 11_914), "mortality": (20_983, 5_243)},
        ),
        Counts(
            "2.1", _rows(299_777, 431_088, 73_141, 4_752_265, 314_035_266, 118_057_948)
        ),
        Counts(
            "2.2", _rows(299_712, 431_231, 73_181, 4_756_326, 313_645_063, 118_171_367)
        ),
        Counts(
            "3.1", _rows(364_627, 546_028, 94_458, 6_364_488, 432_997_491, 158_374_764)
        ),
    ],
}


def compare(account: Account, benchmark: Benchmark) -> None:
    """Adds the comparison to `account`, if the source is a full database."""

    def agreeing(counts: Counts) -> int:
        return sum(account.rows[name] == rows for name, rows in counts.rows.items())

    # A table that is cut off leaves the others to tell which version this is.
    versions, task = COUNTS[benchmark.database.prefix], benchmark.task.name
    counts = max(versions, key=agreeing)
    size, full = account.rows["ICUSTAYS"], counts.rows.get("ICUSTAYS")
    if not (size and full):
        size, full = account.splits.total(), sum(counts.stays.get(task, ()))
    if not agreeing(counts) and size < 0.9 * full:
        return
    tables = {
        f"{name} rows": (account.rows[name], rows)
        for name, rows in counts.rows.items()
        if name in account.rows
    }
    splits, stays = account.splits, {}
    if task in counts.stays:
        developed, test = counts.stays[task]
        stays = {
            "train and validation stays": (splits.total() - splits["test"], developed),
            "test stays": (splits["test"], test),
        }
    account.published = {
        name: {"here": here, "published": published}
        for name, (here, published) in (tables | stays).items()
    }
    account.notes.append(f"The published counts are of version {counts.version}.")
    if len(versions) > 1 and not agreeing(counts):
        known = ", ".join(other.version for other in versions)
        account.notes.append(f"No table has the rows of a known version ({known}).")
        return
    # `clean` has other rules, so its stays may rightly differ.
    binding = tables if benchmark.clean else tables | stays
    if differing := [name for name, (here, there) in binding.items() if here != there]:
        account.warn(
            f"These counts differ from the published ones: {', '.join(differing)}. "
            f"Check that the files are complete, and of version {counts.version}."
        )
