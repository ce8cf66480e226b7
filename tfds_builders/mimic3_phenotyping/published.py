"""Compares a build from the full database with the published counts."""

from tfds_builders.account import Account

ROWS = {
    "PATIENTS": 46_520,
    "ADMISSIONS": 58_976,
    "ICUSTAYS": 61_532,
    "DIAGNOSES_ICD": 651_047,
    "CHARTEVENTS": 330_712_483,
    "LABEVENTS": 27_854_055,
}
TRAIN_AND_VALIDATION = 35_621
TEST = 6_281


def compare(account: Account, *, clean: bool) -> None:
    """Adds the comparison to `account`, if the source is about as large as that."""
    size, full = account.rows["ICUSTAYS"], ROWS["ICUSTAYS"]
    if not size:
        size, full = account.splits.total(), TRAIN_AND_VALIDATION + TEST
    if size < 0.9 * full:
        return
    tables = {
        f"{name} rows": (account.rows[name], rows)
        for name, rows in ROWS.items()
        if name in account.rows
    }
    developed = account.splits["train"] + account.splits["validation"]
    stays = {
        "train and validation stays": (developed, TRAIN_AND_VALIDATION),
        "test stays": (account.splits["test"], TEST),
    }
    account.published = {
        name: {"here": here, "published": published}
        for name, (here, published) in (tables | stays).items()
    }
    # `clean` has other rules, so its stays may rightly differ.
    binding = tables if clean else tables | stays
    if differing := [name for name, (here, there) in binding.items() if here != there]:
        account.warn(
            f"These counts differ from the published ones: {', '.join(differing)}. "
            "Check that the files are complete, and of version 1.4."
        )
