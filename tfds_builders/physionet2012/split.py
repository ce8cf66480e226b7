"""The split of Horn et al. 2020, rebuilt by its recipe."""

from collections.abc import Collection

import numpy as np

from tfds_builders.account import Account
from tfds_builders.download import sha256
from tfds_builders.errors import DataError

SEED = 145469037
OFFICIAL_STAYS = 12_000
# Of the lines `RecordID,split`, under that header and sorted by id.
CHECKSUM = "5c81afb1f9c06e8199a81e88738a61aeeaee9395c45ebef29bf63fe46a93a739"


def horn_split(
    ids: np.ndarray, died: np.ndarray, empty: Collection[int], account: Account
) -> dict[int, str]:
    """Gives the split of each stay in the sorted `ids` that is not `empty`."""
    # Imported here, since it takes a second and only a build needs it.
    from sklearn.model_selection import train_test_split

    # Both cuts draw from one stream, and the empty stays leave only afterwards.
    random = np.random.RandomState(SEED)

    def hold_out(rows: np.ndarray) -> list[np.ndarray]:
        return train_test_split(
            rows, test_size=0.2, stratify=died[rows], random_state=random
        )

    try:
        rest, test = hold_out(np.arange(len(ids)))
        train, validation = hold_out(rest)
    except ValueError:
        raise DataError(
            f"The outcome files list {len(ids)} stays with {died.sum()} deaths, which "
            "is too few to split by In-hospital_death."
        ) from None
    parts = {"train": train, "validation": validation, "test": test}
    split = {
        stay: name
        for name, rows in parts.items()
        for stay in ids[rows].tolist()
        if stay not in empty
    }
    _check(split, len(ids), account)
    return split


def _check(split: dict[int, str], listed: int, account: Account) -> None:
    lines = [f"{stay},{name}\n" for stay, name in sorted(split.items())]
    if sha256("".join(["RecordID,split\n", *lines]).encode()) == CHECKSUM:
        account.notes.append("The split matches the checksum of Horn et al.'s.")
    elif listed == OFFICIAL_STAYS:
        raise DataError(
            "The rebuilt split does not match the checksum of Horn et al.'s. Either "
            "the records or outcomes were edited, or this version of scikit-learn "
            "shuffles differently from 1.9."
        )
    else:
        account.warn(
            f"The outcome files list {listed:,} stays, and the challenge has "
            f"{OFFICIAL_STAYS:,}. The split is not Horn et al.'s, so scores do not "
            "compare with published ones."
        )
