"""Reads a user's events and labels into stays, and accounts for those left out."""

import collections
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.data import spans, splitting, unusual_stays
from keras_caps.experiments.clinical.data.events import EventLog, Events
from keras_caps.experiments.clinical.data.label_tables import LabelTable
from keras_caps.experiments.clinical.data.rules import Rules
from keras_caps.experiments.clinical.data.spans import HOUR, Records, Spans
from keras_caps.experiments.clinical.data.table_stays import TableStays, lay_out
from keras_caps.experiments.clinical.data.variables import Vocabulary, are_events
from keras_caps.experiments.runs.errors import InputError, listed

# Why a stay is left out. Each follows the words "Stays with".
_UNLABELLED, _EVENTLESS = "events and no row of labels", "labels and no events"
_EMPTIED = "no usable event by the time of prediction"
_ENDED = "an end before the prediction time"
_SILENT = "a record that stops before the prediction time"
_TOO_SOON = "a prediction time before the end of the model's window"
WHOLE_STAYS = (
    "Whole stays were read, since there is no window or prediction time. A model can "
    "then tell the outcome from how a stay ends, which predicts nothing."
)


class Source(NamedTuple):
    """Tables, or a MEDS folder, whose labels have been read.

    Attributes:
        read: Adds the events to a log. It is also given the names of the outcomes.
        kinds: The kinds of the labels, where the format states them.
        excluded: Marks, by reason, the labels' stays that the format rules out.
            `read` may add to it.
    """

    read: Callable[..., None]
    labels: LabelTable | None
    rules: Rules
    kinds: Mapping[str, str] = {}
    excluded: Mapping[str, pd.Series] = {}


@dataclasses.dataclass(frozen=True)
class LoadedStays:
    """The stays that can be used, and an account of the rest.

    Attributes:
        series: The stays, in order of id as text.
        labels: The table of labels, if there is one.
        reasons: By id, why each stay that was asked for and is not here was left out.
        account: Counts of what was left out, by cause, in words fit for a report.
        static: The variables that have no times.
        notes: What was inferred, in sentences.
    """

    series: TableStays
    labels: LabelTable | None
    reasons: pd.Series
    account: dict[str, int]
    static: set[str]
    notes: list[str]

    @property
    def ids(self) -> list[str]:
        return list(self.series.names)

    @property
    def facts(self) -> pd.DataFrame:
        """By id, what the labels say of each stay beside its outcomes."""
        if self.labels is None:
            return pd.DataFrame(index=pd.Index(self.ids, name="id"))
        return self.labels.facts.loc[self.ids]

    def take(self, rows: Any) -> Self:
        return dataclasses.replace(self, series=self.series[rows])

    def without(self, reasons: np.ndarray) -> Self:
        """Leaves out the stays that have a reason, which is "" for the others."""
        has_one = reasons != ""
        new = pd.Series(reasons[has_one], self.series.names[has_one], object)
        counts = collections.Counter(f"Stays with {reason}" for reason in new)
        of_stays = {k: n for k, n in self.account.items() if k.startswith("Stays")}
        return dataclasses.replace(
            self.take(~has_one),
            reasons=pd.concat([self.reasons, new]),
            account=of_stays | counts | self.account,
        )


class EventFilter:
    """Decides which stays and events of a log are read, and counts the others.

    Args:
        log: The events. If there are labels, its stays are theirs, in their order.
        source: Where the events came from.
        covariates: The labels' columns that are read as static events.
        drop_unmatched: Whether stays may be in only one of the tables.
    """

    def __init__(
        self,
        log: EventLog,
        source: Source,
        covariates: Sequence[str],
        drop_unmatched: bool,
    ) -> None:
        labels = source.labels
        self._log, self._labels, self.rules = log, labels, log.rules
        self.notes = [*(labels.notes if labels else ()), *log.notes]
        self.account = collections.Counter[str]()
        self.reasons = np.full(len(log.ids), "", object)
        self._is_event = are_events(log.codes, self.rules)
        self.records = Records.of(log, self._events())
        self._check_tables(drop_unmatched)
        for reason, marked in source.excluded.items():
            self.exclude(marked[log.ids].to_numpy(), reason, warn=True)
        if labels and covariates:
            log.add(lambda: [labels.covariate_events(covariates)])
            self._is_event = are_events(log.codes, self.rules)
        spans.refuse_doubtful_times(log, self.records)
        if log.form == "numbers" and not self.rules.declared_unit:
            self.notes.append("The times are read as hours.")
        self._find_spans()
        self._survey()

    def _events(self) -> Iterator[Events]:
        return (events.where(self._is_event[events.code]) for events in self._log)

    def _check_tables(self, drop_unmatched: bool) -> None:
        """Matches the stays of the events with those of the labels."""
        log, has_events = self._log, self.records.has_events
        unlabelled, eventless = sorted(log.unwanted), sorted(log.ids[~has_events])
        _refuse_respelled(unlabelled, eventless)
        if self._labels and not self._labels.is_whole:
            unlabelled = []
            if eventless:
                raise InputError(f"The events have no stay {eventless[0]!r}.")
        if not has_events.any() and not unlabelled:
            history = self.rules.history
            raise InputError(
                f"The subjects have no usable event in the {history:g} hours before "
                "the prediction time. Are the labels this folder's? Is `history` long "
                "enough?"
                if history
                else "The events table has no values."
            )
        if self._labels and not self.rules.history:
            for what, ids in (_UNLABELLED, unlabelled), (_EVENTLESS, eventless):
                if ids and not (drop_unmatched and has_events.any()):
                    raise InputError(
                        f"{len(ids)} id(s) have {what}, such as {ids[0]!r}."
                    )
            self.exclude(~has_events, _EVENTLESS, warn=True)
        if unlabelled:
            self.account = collections.Counter(
                {f"Stays with {_UNLABELLED}": len(unlabelled)} | self.account
            )
            _warn_of_stays(unlabelled, _UNLABELLED)

    @property
    def is_kept(self) -> np.ndarray:
        return self.reasons == ""

    def exclude(self, stays: np.ndarray, reason: str, *, warn: bool = False) -> None:
        if (stays := stays & self.is_kept).any():
            self.reasons[stays] = reason
            self.account[f"Stays with {reason}"] += int(stays.sum())
            # A model's caller is given each stay's reason.
            if warn and not self.rules.source:
                _warn_of_stays(sorted(self._log.ids[stays]), reason)

    def _find_spans(self) -> None:
        log, labels, rules, records = self._log, self._labels, self.rules, self.records
        until, ends = None, np.full(len(log.ids), np.nan)
        if labels and labels.until is not None:
            until = spans.label_seconds(log, labels.until, "prediction_time")
        if labels and labels.ends is not None and not rules.is_earlier:
            ends = spans.label_seconds(log, labels.ends, "end_time")
        self.is_declared = until is not None or bool(rules.window)
        if rules.already_cut:
            until = np.maximum(records.last, records.first)
        elif not self.is_declared:
            until = np.where(np.isnan(ends), np.inf, ends)
        self.spans = Spans.of(records, rules.window, until)
        self.silence_hours = rules.source.get("silence_hours", np.inf)
        # A MEDS task states who is at risk by giving the subject a label.
        is_settled = rules.is_earlier or rules.already_cut or rules.history
        if is_settled or not (self.is_declared and log.form):
            return

        if rules.source and rules.window and not rules.source.get("prediction_time"):
            hours = (self.spans.end - records.first + spans.ROUNDING_SECONDS) / HOUR
            self.exclude(np.isfinite(hours) & (hours < rules.window), _TOO_SOON)
        self.exclude(ends < self.spans.cutoff - spans.ROUNDING_SECONDS, _ENDED)
        if not rules.source:
            self.silence_hours = spans.usual_silence(
                log, records, self.spans, self.is_kept
            )
        at_risk = spans.are_at_risk(records, self.spans, ends, self.silence_hours)
        self.exclude(~at_risk & records.has_events, _SILENT)

    def _survey(self) -> None:
        """Counts the events that may be read, and names their variables."""
        log, rules, codes, is_kept = (
            self._log,
            self.rules,
            self._log.codes,
            self.is_kept,
        )
        timed, untimed, changing, empty = np.zeros((4, len(codes)), int)
        late = 0
        for events in log:
            is_later = events.time > self.records.first[events.stay]
            is_event, is_static = self._is_event[events.code], np.isnan(events.time)
            is_used, is_late = is_kept[events.stay], self.spans.is_late(events)
            late += int((is_used & is_event & is_late).sum())
            for counts, marked in (
                (timed, is_used & is_event & ~is_late & ~is_static),
                (untimed, is_used & is_event & is_static),
                (changing, is_event & is_later),
                (empty, is_used & ~is_event),
            ):
                counts += np.bincount(events.code[marked], minlength=len(codes))

        # A value of a variable that changes has lost its time, and may be from later.
        inputs = pd.Index([code.variable for code in codes], dtype=object)
        self.timed = set(rules.source.get("timed", ()))
        if not rules.source:
            self.timed = {*inputs[changing > 0], *log.timed_elsewhere}
        self._has_lost_time = inputs.isin(self.timed) & (not rules.is_earlier)
        self.vocabulary = Vocabulary(
            codes, timed + untimed * ~self._has_lost_time, rules
        )
        self._check_static_values(inputs)
        self._with_times = set(inputs[timed > 0])

        self.event_counts = {"Events after the time of prediction": late}
        lost = untimed * self._has_lost_time
        for what, by_variable in {
            "without a value": pd.Series(empty, inputs),
            "without a time, of a variable that changes": pd.Series(lost, inputs),
            "with a word where others have a number": pd.Series(self.vocabulary.words),
        }.items():
            if count := int(by_variable.sum()):
                self.event_counts[f"Events {what}"] = count
                names = listed(sorted(set(by_variable.index[by_variable > 0])), 10)
                warnings.warn(
                    f"Left out {count:,} event(s) {what}: {names}.", stacklevel=2
                )

    def _check_static_values(self, inputs: pd.Index) -> None:
        """Looks for a value that should hold for the whole stay, and does not."""
        rules, vocabulary = self.rules, self.vocabulary
        static = self.readable(
            events.where(np.isnan(events.time)) for events in self._log
        )
        facts = pd.concat(
            pd.DataFrame(events._asdict()).drop_duplicates()
            for events in vocabulary.translated(static)
        ).drop_duplicates()
        twice = facts[facts.duplicated(["stay", "code"], keep=False)]
        if rules.history and not rules.is_earlier:
            names = {
                vocabulary.inputs[vocabulary.names[i]] for i in twice["code"].unique()
            }
            self.timed |= names - {"age", "sex"}
            self._has_lost_time = inputs.isin(self.timed)
        elif len(twice) and not rules.history:
            stay, channel = twice["stay"].iloc[0], twice["code"].iloc[0]
            one, other, *_ = twice.query("stay == @stay and code == @channel")["value"]
            place = self._log.place_of(
                lambda events: (
                    (events.stay == stay)
                    & (vocabulary.channels(events) == channel)
                    & np.isnan(events.time)
                    & (events.value != one)
                )
            )
            raise InputError(
                f"{place}: the time is empty, so the value holds for the whole stay, "
                f"but {vocabulary.names[channel]!r} is then both {one:g} and "
                f"{other:g}. Give each its time."
            )

    def readable(self, parts: Iterable[Events] | None = None) -> Iterator[Events]:
        """The events of the stays at risk that were known by the prediction time."""
        is_kept = self.is_kept
        for events in self._log if parts is None else parts:
            has_lost_time = self._has_lost_time[events.code] & np.isnan(events.time)
            is_used = is_kept[events.stay] & self._is_event[events.code]
            yield events.where(is_used & ~self.spans.is_late(events) & ~has_lost_time)

    def stays(self, step: float, steps: int | None = None) -> LoadedStays:
        """Lays out the stays. Before the last `steps`, only latest values are kept."""
        log, vocabulary, span = self._log, self.vocabulary, self.spans

        def parts() -> Iterator[Events]:
            return vocabulary.translated(self.readable())

        if self.rules.is_earlier:
            span = Spans.of(Records.of(log, parts()), None, None)
        series = lay_out(
            log, parts(), span, self.is_kept, vocabulary.names, step, steps
        )
        is_empty = series.cells[:, 0] == series.cells[:, 1]
        self.exclude(is_empty, _EMPTIED, warn=True)
        order, is_kept = log.ids.argsort(), self.is_kept
        return LoadedStays(
            series[order[is_kept[order]]],
            self._labels,
            pd.Series(self.reasons[~is_kept], log.ids[~is_kept], object),
            {
                what: n
                for what, n in (dict(self.account) | self.event_counts).items()
                if n
            },
            {
                n
                for n in vocabulary.names
                if vocabulary.inputs.get(n) not in self._with_times
            },
            self.notes,
        )


def for_training(
    given: Source,
    outcomes: Sequence[str],
    covariates: Sequence[str],
    drop_unmatched: bool,
) -> tuple[LoadedStays, dict[str, Any], pd.DataFrame]:
    """The stays, what a model needs to read others alike, and the dropped variables."""
    labels, rules = given.labels, given.rules
    assert labels is not None
    with EventLog(rules, labels.ids) as log:
        given.read(log, outcomes=outcomes)
        found = EventFilter(log, given, covariates, drop_unmatched)
        vocabulary, facts = found.vocabulary, labels.facts
        is_training = np.asarray(facts.get("split", ["train"] * len(facts))) == "train"
        patients = splitting.patient_numbers(facts)
        dropped = vocabulary.select(found.readable(), patients, is_training, covariates)
        _refuse_to_have_nothing(found, dropped)
        hours = (found.spans.end - found.spans.start)[found.is_kept] / HOUR
        step = rules.step or (1.0 if rules.is_earlier else spans.default_step(hours))
        stays = found.stays(step)
    if not rules.is_earlier:
        unusual_stays.refuse_odd_sexes(stays.series)
        stays = stays.without(unusual_stays.in_training(stays.series))
    further = {
        "prediction_time": labels.until is not None,
        "covariates": list(covariates),
        "timed": sorted(found.timed & {vocabulary.inputs[n] for n in vocabulary.names}),
        "silence_hours": np.isfinite(found.silence_hours) and found.silence_hours,
    }
    usual = unusual_stays.usual_times(
        stays.series, splitting.patient_numbers(stays.facts)
    )
    source = rules.as_source() | vocabulary.as_source() | {"step": step, "usual": usual}
    source |= {key: value for key, value in further.items() if value}
    if len(dropped):
        stays.account["Variables and categories that were left out"] = len(
            vocabulary.inputs
        ) - len(vocabulary.names)
    stays.notes.extend(_span_notes(found, stays, step))
    return stays, source, dropped


def _refuse_to_have_nothing(found: EventFilter, dropped: pd.DataFrame) -> None:
    if not found.is_kept.any():
        raise InputError(f"No stay is left. {left_out(found.account)}")
    if not found.vocabulary.names and len(dropped):
        raise InputError(
            f"No variable is left: {listed(list(dropped['variable']), 5)} are "
            f"{dropped['cause'][0]}."
        )
    if not found.vocabulary.names:
        raise InputError("No stay has a usable event by the time of prediction.")


def left_out(account: dict[str, int]) -> str:
    """The stays that an account counts, in a sentence."""
    counts = [
        f"{count:,} {what.removeprefix('Stays ')}"
        for what, count in account.items()
        if what.startswith("Stays")
    ]
    return f"Stays left out: {'; '.join(counts)}." if counts else ""


def _span_notes(found: EventFilter, stays: LoadedStays, step: float) -> Iterator[str]:
    if not found.is_declared:
        yield WHOLE_STAYS
    if not found.rules.step and step != 1:
        yield f"A step is {step:g} hours, so that the model reads the stays whole."
    if f"Stays with {_SILENT}" in stays.account:
        yield (
            "Who was still at risk at the prediction time was worked out from the "
            "records. A column end_time in the labels would say it exactly."
        )


def for_model(given: Source, steps: int, *, drop_unknown: bool = False) -> LoadedStays:
    """The stays as a model that has the source's rules reads their last `steps`."""
    labels, rules = given.labels, given.rules
    source, has_times = rules.source, labels is not None and labels.until is not None
    needs_times = source.get("prediction_time") and not has_times
    if needs_times and not rules.already_cut:
        raise InputError(
            "The model was trained with a prediction time, and none is given here. "
            "Give labels with a column prediction_time. If each stay's events end at "
            "its prediction time, say that they are `already_cut` (--already-cut)."
        )
    if rules.already_cut and not needs_times:
        raise InputError(
            "`already_cut` (--already-cut) stands in for the column prediction_time, "
            "which is either given here or not needed by this model."
        )
    with EventLog(rules, labels.ids if labels else None) as log:
        given.read(log)
        covariates = list(source.get("covariates", ()))
        there = {code.variable for code in log.codes}
        of_labels = [name for name in covariates if labels and labels.has(name)]
        if absent := [name for name in covariates if name not in {*of_labels, *there}]:
            raise InputError(
                f"The model reads {listed(absent)} from the labels. Give labels with "
                "these columns (--labels), or add them to the events."
            )
        found = EventFilter(log, given, of_labels, drop_unmatched=True)
        unknown, mistakes = found.vocabulary.unknown()
        if mistakes and not drop_unknown:
            place = log.place_of(
                lambda events: found.vocabulary.has_name(mistakes, events)
            )
            raise InputError(
                f"{place}: the model knows nothing of {listed(mistakes)}. Correct or "
                "drop the rows whose variable is none of those the model knows "
                f"({listed(found.vocabulary.names, 50)})."
            )
        stays = found.stays(source["step"], steps)
        is_in_doubt = log.form == "numbers" and not rules.declared_unit
    if unknown:
        what = "Variables and categories that the model was not trained on"
        stays.account[what] = len(unknown)
        # MEDS has thousands of codes, of which a model reads only a few.
        if not rules.history:
            names = listed(sorted(unknown))
            message = f"Left out {names}, which the model was not trained on."
            warnings.warn(message, stacklevel=2)
    if not rules.is_earlier:
        unusual_stays.refuse_odd_sexes(stays.series)
    usual = source.get("usual", {})
    unusual_stays.check_table(
        stays.series, usual, is_in_doubt and not found.is_declared
    )
    return stays.without(unusual_stays.by_their_times(stays.series, usual, steps))


def _warn_of_stays(ids: Sequence[str], reason: str) -> None:
    message = f"Left out {len(ids):,} stay(s) with {reason}: {listed(ids, 5)}."
    warnings.warn(message, stacklevel=2)


def _refuse_respelled(of_events: Sequence[str], of_labels: Sequence[str]) -> None:
    """A spreadsheet turns 007 into 7, which must not pass for two other stays."""
    keys = [
        pd.Series(ids, [name.casefold().lstrip("0") for name in ids], object)
        for ids in (of_events, of_labels)
    ]
    if len(both := keys[0].index.intersection(keys[1].index)):
        event, label = (ids[[both[0]]].iloc[0] for ids in keys)
        raise InputError(
            f"{len(both):,} id(s) are written differently in the two tables, such as "
            f"{event!r} in the events and {label!r} in the labels. Save ids as text."
        )
