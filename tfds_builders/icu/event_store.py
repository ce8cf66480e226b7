"""Holds the kept events compactly, and gives them back stay by stay."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tfds_builders.account import Account
from tfds_builders.icu.channels import EPSILON, Observations

# Events are sorted one bucket of subjects at a time, which bounds the working memory.
_BUCKETS = 64
# An event's key packs its subject within the bucket, its time and its variable.
_VARIABLE_BITS = 5
_TIME_BITS = 39
_YEAR_ZERO = np.datetime64("0000-01-01", "s").astype(np.int64)
_EVENT = np.dtype([("key", np.int64), ("stay", np.int32), ("reading", np.int32)])

_SUPERSEDED = "dropped: a greater value has the same time"


class EventStore:
    """Events by subject, since the benchmark settles ties across a subject's stays.

    A stay's observations end at its `hours`, which may be before the stay does.
    """

    def __init__(self, stays: pd.DataFrame) -> None:
        subject = pd.factorize(stays.subject)[0]
        self._bucket = (subject % _BUCKETS).astype(np.uint8)
        # Adding seconds since 1970 to a stay's origin gives a moment of its subject.
        self._origin = ((subject // _BUCKETS) << _TIME_BITS) - _YEAR_ZERO
        self._intime = self._origin + _seconds(stays.intime)
        self._outtime = self._origin + _seconds(stays.outtime.fillna(stays.intime))
        self._outtime[stays.outtime.isna()] = -1
        self._hours = stays.hours.to_numpy()
        self._batches: list[tuple[np.ndarray, np.ndarray]] = []

    def add(
        self,
        stay: np.ndarray,
        seconds: np.ndarray,
        variable: np.ndarray,
        reading: np.ndarray,
    ) -> None:
        bucket = self._bucket[stay]
        order = np.argsort(bucket, kind="stable")
        events = np.empty(len(stay), _EVENT)
        moment = self._origin[stay] + seconds
        events["key"] = (moment << _VARIABLE_BITS | variable)[order]
        events["stay"], events["reading"] = stay[order], reading[order]
        bounds = np.searchsorted(bucket[order], np.arange(_BUCKETS + 1))
        self._batches.append((events, bounds))

    def set_readings(self, values: Sequence[float], strengths: Sequence[Any]) -> None:
        """Says what each reading's number stands for, and which readings win ties."""
        weakest_first = sorted(range(len(values)), key=strengths.__getitem__)
        self._rank = np.argsort(weakest_first)
        self._value_of_rank = np.array(values, np.float32)[weakest_first]

    def observations(
        self, wanted: np.ndarray, account: Account
    ) -> Iterator[tuple[int, Observations]]:
        """Gives the observations of each of the `wanted` stays that has any.

        A subject's stays must be asked for together, or its events count twice.
        """
        for bucket in np.unique(self._bucket[wanted]):
            stays = wanted[self._bucket[wanted] == bucket]
            yield from self._bucket_observations(bucket, stays, account)

    def _sorted_events(self, bucket: int, stays: np.ndarray) -> list[np.ndarray]:
        parts = [e[bounds[bucket] : bounds[bucket + 1]] for e, bounds in self._batches]
        key, stay, reading = (
            np.concatenate([part[field] for part in parts])
            for field in ("key", "stay", "reading")
        )
        same_subject = np.isin(self._origin, self._origin[stays])
        order = np.flatnonzero(same_subject[stay])
        order = order[np.argsort(key[order])]
        return [key[order], stay[order], reading[order]]

    def _bucket_observations(
        self, bucket: int, stays: np.ndarray, account: Account
    ) -> Iterator[tuple[int, Observations]]:
        key, owner, reading = self._sorted_events(bucket, stays)
        if not len(key):
            return
        starts = np.flatnonzero(np.diff(key, prepend=-1))
        value = self._value_of_rank[np.maximum.reduceat(self._rank[reading], starts)]
        charted = key >> _VARIABLE_BITS
        moment, variable = charted[starts], key[starts] & (2**_VARIABLE_BITS - 1)
        used = np.zeros(len(starts), bool)
        for stay in stays:
            intime, length = self._intime[stay], self._hours[stay]
            first, last = np.searchsorted(
                moment, [intime, intime + int(length * 3600) + 2]
            )
            hours = ((moment[first:last] - intime) / 60) / 60
            inside = hours < length + EPSILON
            # After OUTTIME, a moment counts only if some event there names this stay.
            late = inside & (moment[first:last] > self._outtime[stay])
            if late.any():
                span = slice(
                    *np.searchsorted(charted, moment[[first, last - 1]] + [0, 1])
                )
                own = charted[span][owner[span] == stay]
                inside &= ~late | np.isin(moment[first:last], own)
            if len(rows := first + np.flatnonzero(inside)):
                used[rows] = True
                yield (
                    int(stay),
                    Observations(hours[inside], variable[rows], value[rows]),
                )
        account.events[_SUPERSEDED] += len(key) - len(starts)
        account.events["kept"] += used.sum()


def _seconds(times: pd.Series) -> np.ndarray:
    return times.to_numpy().astype("datetime64[s]").astype(np.int64)
