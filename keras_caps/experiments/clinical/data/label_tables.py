"""A table of labels: its outcomes, and what else it says of each stay."""

import copy
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.data.events import (
    LIKE_AN_ID,
    Part,
    no_such_column,
    wide_part,
)
from keras_caps.experiments.clinical.data.label_kinds import CLASS, NUMBER, LabelKinds
from keras_caps.experiments.clinical.data.rules import Rules, as_input_errors
from keras_caps.experiments.clinical.data.splitting import (
    SMALLEST_GROUP,
    patient_numbers,
)
from keras_caps.experiments.clinical.data.variables import spelled_alike
from keras_caps.experiments.runs.errors import InputError, listed

YES_NO, IGNORE = "yes-no", "ignore"
MAX_CLASSES = 50
# What `facts` puts before the user's own name for such a column.
SUBGROUP, EXISTING_SCORE = "subgroup:", "score:"
_KINDS = (YES_NO, CLASS, NUMBER, IGNORE)
_ANSWERS = {"yes": 1, "y": 1, "true": 1, "no": 0, "n": 0, "false": 0}
# Up to this many different whole numbers may as well be codes.
_FEW = 10
_LIKE_A_NUMBER = re.compile(
    r"[<>≤≥=~ ]*[-+−]?(inf(inity)?|nan|[.,]?\d[\d.,'’\s]*(e[-+]?\d+)?%?)|true|false",
    re.IGNORECASE,
)
_PATIENTS = "patient_id", "subject_id", "person_id", "mrn"
# These are known on admission, so they are inputs unless the user says otherwise.
_COVARIATES = "age", "sex", "gender"
_NO_OUTCOME = re.compile(
    r"(age|sex|gender|race|ethnicity|height|weight|bmi|insurance|language|site|centre"
    r"|center|hospital|ward|unit|careunit|year|saps|apache|oasis|charlson|elixhauser)"
    r"[\W_]?(\d|i+|iv|years?|kg|cm|score|group|type|at[\W_]?admission)?",
    re.IGNORECASE,
)


class LabelTable:
    """Reads a table of labels, and sets aside the columns that have a role.

    Args:
        labels: A data frame, an Arrow table or a path.
        rules: Their `columns` name the roles.
        subgroups: Columns that a report gives scores by.
        existing_scores: Columns with a score that a report compares the model with.
        declared: Columns that the user has given another use.

    Attributes:
        ids: The stays' ids as text.
        until: Their prediction times, if the table has them.
        ends: The times at which they ended, if it has those.
        is_whole: Whether it is meant to list all the stays of the events.
        facts: By id: `patient` and `split` if the table has them, the subgroups and
            the existing scores.
        notes: What was inferred, in sentences.
    """

    def __init__(
        self,
        labels: Any,
        rules: Rules,
        subgroups: Sequence[str] = (),
        existing_scores: Sequence[str] = (),
        declared: Collection[str] = (),
    ) -> None:
        from tfds_builders.reading import cells
        from tfds_builders.reading.own_table import OwnTable

        if labels is None:
            raise InputError("A table of events needs a table of labels.")
        ids = [*rules.names_for("label_id"), *rules.names_for("id")]
        if isinstance(labels, pd.DataFrame | pd.Series):
            labels = _with_index_as_id(pd.DataFrame(labels), ids)
        self._table = table = OwnTable(labels, "The labels", ids, rules.encoding)
        if not (id_column := table.find(*ids)):
            raise no_such_column(table, "label_id" if rules.columns else "id", rules)
        self._id_column, self._rows = id_column, table.read(table.names)
        self.notes: list[str] = []
        self._hides_rare_classes = not rules.is_earlier
        roles = self._roles(rules, {*map(table.find, [*declared, *subgroups])})
        self._others = [n for n in table.names if n not in (id_column, *roles.values())]

        self.is_whole = True
        self.ids = pd.Index(self._names(id_column), dtype=object, name="id")
        if len(twice := self.ids[self.ids.duplicated()].unique()):
            raise InputError(
                f"{len(twice):,} id(s) have more than one row of labels, such as "
                f"{twice[0]!r}."
            )
        self.facts = pd.DataFrame(index=self.ids)
        if "patient" in roles:
            self.facts["patient"] = self._names(roles["patient"])
        if "split" in roles:
            splits = self._rows.trimmed(roles["split"]).to_pylist()
            self.facts["split"] = [split.lower() for split in splits]
        self.until, self.ends = (
            cells.times(self._rows, roles[role])[0] if role in roles else None
            for role in ("prediction_time", "end_time")
        )
        if self.until and (is_empty := np.isnan(self.until.values)).any():
            stay = self.ids[is_empty.argmax()]
            raise InputError(f"The prediction_time of stay {stay!r}: it is empty.")
        for name in self._spelled(subgroups, "as a subgroup"):
            groups = self._cells(name)
            groups.distinct()
            self.facts[SUBGROUP + name] = groups.text()
        for name in self._spelled(existing_scores, "as an existing score"):
            self.facts[EXISTING_SCORE + name] = self._cells(name).numbers()
        self._aside = {*map(table.find, [*subgroups, *existing_scores])}

    def _roles(self, rules: Rules, declared: set[str | None]) -> dict[str, str]:
        table, roles = self._table, {}
        for role in ("patient", "split", "prediction_time", "end_time"):
            name = rules.columns.get(role)
            if name and not table.find(name):
                raise no_such_column(table, role, rules)
            found = table.find(*rules.names_for(role))
            if found and (name or found not in declared):
                roles[role] = found
        found = table.find(*_PATIENTS)
        is_free = found not in (self._id_column, *declared) and not rules.is_earlier
        if found and is_free and "patient" not in {*roles, *rules.columns}:
            roles["patient"] = found
            self.notes.append(f"The column {found!r} is read as the patient.")
        return roles

    def _names(self, column: str) -> list[str]:
        from tfds_builders.reading import cells

        index, names = cells.ids(self._rows, column)
        return [names[place] for place in index.tolist()]

    def _cells(self, name: str, ids: Sequence[str] | None = None) -> "LabelCells":
        from tfds_builders.reading import cells

        column = cells.as_series(self._rows, name).set_axis(self.facts.index)
        return LabelCells((column if ids is None else column.loc[ids]).rename(name))

    def _spelled(self, names: Collection[str], use: str) -> list[str]:
        """The columns with these names, as the table spells them."""
        if absent := [name for name in names if not self.has(name)]:
            raise InputError(
                f"The labels have no column {listed(absent)} to read {use}. Their "
                f"columns are {listed(self._others)}."
            )
        return list(dict.fromkeys(self._table.find(name) or name for name in names))

    def has(self, name: str) -> bool:
        return self._table.find(name) in self._others

    def only(self, stay: str) -> Self:
        if stay not in self.ids:
            raise InputError(f"The labels have no stay {stay!r}.")
        one, rows = copy.copy(self), self.ids == stay
        one.ids, one.is_whole = self.ids[rows], False
        one.until, one.ends = (
            times and times.at(rows) for times in (self.until, self.ends)
        )
        return one

    def covariate_events(self, names: Sequence[str]) -> Part:
        variables = dict(
            zip(self._spelled(names, "as a covariate"), names, strict=True)
        )
        return wide_part(self._rows, {"id": self._id_column}, variables)

    def outcomes_and_covariates(
        self,
        outcomes: Sequence[str] | None,
        covariates: Sequence[str] | None,
        kinds: Mapping[str, str],
        rules: Rules,
    ) -> tuple[dict[str, str | None], list[str]]:
        """The outcomes, each with its kind if that is declared, and the covariates."""
        if wrong := [kind for kind in kinds.values() if kind not in _KINDS]:
            raise InputError(f"A kind must be one of {_KINDS}. Received: {wrong[0]!r}")
        self._spelled(kinds, "as the kind given")
        kind_of = {self._table.find(name): kind for name, kind in kinds.items()}
        inputs = self._spelled(covariates or (), "as a covariate")
        free = [
            name
            for name in self._others
            if name not in (*self._aside, *inputs) and kind_of.get(name) != IGNORE
        ]
        named = self._spelled(outcomes or (), "as an outcome")
        if both := [name for name in named if name not in free]:
            raise InputError(
                f"{listed(both)} is named as an outcome and for another use."
            )
        if not rules.is_earlier:
            unasked = [name for name in free if name not in (*named, *kind_of)]
            if covariates is None:
                inputs = [name for name in unasked if name.lower() in _COVARIATES]
            free = [name for name in free if name not in inputs]
            doubtful = [n for n in unasked if n in free and _NO_OUTCOME.fullmatch(n)]
            if doubtful and not named:
                raise InputError(
                    f"The labels' column {listed(doubtful)} is probably no outcome. "
                    "Name the `outcomes` (--outcomes NAME ...), and any `covariates` "
                    "for the model to read (--covariates NAME ...)."
                )
        if not (found := named or free):
            raise InputError("The labels have no column to predict.")
        if inputs:
            self.notes.append(f"The model reads {listed(inputs)} from the labels.")
        if unread := [name for name in free if name not in found]:
            if typed := [name for name in unread if name in kind_of]:
                raise InputError(f"`kinds` names {listed(typed)}, which is no outcome.")
            self.notes.append(f"The labels' {listed(unread)} are not read.")
        return {name: kind_of.get(name) for name in found}, inputs

    def labels(
        self, ids: Sequence[str], outcomes: Mapping[str, str | None]
    ) -> tuple[np.ndarray, LabelKinds]:
        """The outcomes of `ids`, each of its declared kind or else of the plain one."""
        columns: list[tuple[str, np.ndarray]] = []
        kinds = {}
        for name, declared in outcomes.items():
            cells = self._cells(name, ids)
            kind = kinds[name] = declared or cells.kind()
            if kind == CLASS:
                if len(self._patients(ids).unique()) >= SMALLEST_GROUP:
                    self._forget_rare_classes(cells, ids)
                if len(classes := cells.distinct()) < 2:
                    raise InputError(
                        f"The label {name!r} needs two or more classes of "
                        f"{SMALLEST_GROUP} patients. If it is no label, leave it out "
                        f"(--kinds {name}={IGNORE})."
                    )
                names = [f"{name}={one}" for one in classes]
                columns += zip(names, cells.one_hot(classes).T, strict=True)
            else:
                values = cells.numbers() if kind == NUMBER else cells.answers()
                columns.append((name, values))
        others = {name: kind for name, kind in kinds.items() if kind != YES_NO}
        labels = np.stack([values for _, values in columns], 1, dtype="float32")
        return labels, LabelKinds([name for name, _ in columns], others)

    def _patients(self, ids: Sequence[str]) -> pd.Series:
        return pd.Series(patient_numbers(self.facts.loc[ids]))

    def _forget_rare_classes(
        self, cells: "LabelCells", ids: Sequence[str], but: Sequence[str] = ()
    ) -> None:
        """A model names its classes, so one of a few patients becomes unknown."""
        if not self._hides_rare_classes:
            return
        cells.distinct()
        counts = self._patients(ids).groupby(cells.text()).nunique()
        if rare := [c for c in counts.index[counts < SMALLEST_GROUP] if c not in but]:
            warnings.warn(
                f"The label {cells.name!r} counts as unknown in {cells.forget(rare):,} "
                f"stay(s), whose classes have fewer than {SMALLEST_GROUP} patients: "
                f"{listed(rare)}.",
                stacklevel=2,
            )

    def check_against(self, kinds: LabelKinds) -> None:
        absent = [name for name in kinds.columns if not self.has(name)]
        if len(absent) == len(kinds.columns):
            self._spelled(absent, "as the model's label")
        if absent:
            warnings.warn(f"The labels lack {listed(absent)}.", stacklevel=2)

    def labels_as(self, ids: Sequence[str], kinds: LabelKinds) -> np.ndarray:
        """The labels of `ids` in a model's columns. One that is absent is unknown."""
        unknown = np.where(kinds.is_number, np.nan, -1).astype("float32")
        labels = np.tile(unknown, (len(ids), 1))
        for name, columns in kinds.columns.items():
            if not self.has(name):
                continue
            with as_input_errors():
                cells = self._cells(name, ids)
            if name in kinds.classes:
                classes = [kinds.names[i].removeprefix(f"{name}=") for i in columns]
                self._forget_rare_classes(cells, ids, but=classes)
                labels[:, columns] = cells.one_hot(classes)
            elif kinds.is_number[columns[0]]:
                labels[:, columns[0]] = cells.numbers()
            else:
                labels[:, columns[0]] = cells.answers()
        if not kinds.is_known(labels).any():
            raise InputError("None of the labels is known.")
        return labels


def _with_index_as_id(labels: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Makes the index the ids, if no column has one of their `names`."""
    from tfds_builders.reading.delimited import column_key

    keys = {column_key(str(name)) for name in [*labels.columns, *labels.index.names]}
    is_plain = labels.index.name is None and isinstance(labels.index, pd.RangeIndex)
    if is_plain or labels.index.nlevels > 1 or keys & set(map(column_key, names)):
        return labels
    return labels.rename_axis("id")


def _is_word(text: str) -> bool:
    return not _LIKE_A_NUMBER.fullmatch(text)


class LabelCells:
    """One column of a table of labels, whose index holds the stays' ids."""

    def __init__(self, column: pd.Series) -> None:
        from tfds_builders.reading.cells import LARGEST, stay_name
        from tfds_builders.reading.rows import EMPTY

        self.name, self._ids = str(column.name), column.index
        if column.dtype.kind in "mM":
            raise InputError(
                f"The labels' column {self.name!r} holds times. Give a length as a "
                f"number, or leave the column out{self._how('ignore')}."
            )
        self._codes, cells = pd.factorize(column)
        text = [stay_name(cell) for cell in cells]
        words = {t.lower() for t in text if t not in EMPTY and _is_word(t)}
        # Beside "Mild" and "Severe" it is a class, and not Python's word for empty.
        kept = "None" if words - _ANSWERS.keys() else None
        self._text = pd.Series(
            [None if t != kept and t in EMPTY else t for t in text],
            dtype=object,
        )
        numbers = pd.to_numeric(self._text, errors="coerce").astype(float)
        self._numbers = numbers.where(numbers.abs() <= LARGEST)
        answers = self._text.map(lambda t: _ANSWERS.get(str(t).lower())).astype(float)
        self._answers = answers.fillna(numbers.where(numbers.isin((-1, 0, 1))))

    def kind(self) -> str:
        """The kind that the cells leave no doubt of."""
        given = self._text.notna()
        answers, numbers = self._answers[given], self._numbers[given]
        if answers.notna().all():
            return YES_NO
        if LIKE_AN_ID.fullmatch(self.name.strip()):
            raise InputError(
                f"The labels' column {self.name!r} looks like an id. Name it in "
                f"`columns` if it is the patient (--columns patient={self.name}), or "
                f"leave it out{self._how('ignore')}."
            )
        if numbers.isna().all() and answers.isna().all():
            is_word = self._text.map(lambda t: _is_word(str(t)))
            self._refuse(
                ~is_word.astype(bool) & (self._text != "None"),
                "is not a plain number, such as 1234.5. Correct it, or say that "
                f"these are classes{self._how(CLASS)}",
            )
            return CLASS
        if numbers.isna().any():
            odd = answers.isna() if answers.notna().any() else numbers.isna()
            odd = odd & numbers.isna() if (odd & numbers.isna()).any() else odd
            self._refuse(
                odd.reindex(given.index, fill_value=False),
                "is unlike the column's other cells. Leave an unknown label empty, or "
                f"say that these are classes{self._how(CLASS)}",
            )
        if numbers.nunique() <= _FEW and (numbers % 1 == 0).all():
            found = ", ".join(f"{number:g}" for number in np.unique(numbers))
            raise InputError(
                f"The label {self.name!r} holds {found}. Yes and no are 1 and 0. "
                f"Otherwise say whether these are classes{self._how(CLASS)} or "
                f"numbers{self._how(NUMBER)}."
            )
        if set(numbers[numbers < 0]) == {-1}:
            self._refuse(
                self._numbers == -1,
                "may stand for unknown. Leave an unknown number empty, or say that "
                f"all are numbers{self._how(NUMBER)}",
            )
        return NUMBER

    def answers(self) -> np.ndarray:
        """1, 0, or -1 for unknown."""
        self._refuse(self._answers.isna(), "is none of 1, 0, yes, no, true and false")
        return np.nan_to_num(self._spread(self._answers), nan=-1)

    def numbers(self) -> np.ndarray:
        self._refuse(self._numbers.isna(), "is not a plain number, such as 1234.5")
        return self._spread(self._numbers)

    def text(self) -> np.ndarray:
        """Each stay's class or group, or None."""
        return np.append(self._text.to_numpy(object), [None])[self._codes]

    def distinct(self) -> list[str]:
        found = sorted(set(self._text.dropna()))
        if len(found) > MAX_CLASSES:
            raise InputError(
                f"The labels' column {self.name!r} has {len(found):,} different "
                f"values, and the limit for classes and subgroups is {MAX_CLASSES}. "
                f"Merge some, or leave the column out{self._how('ignore')}."
            )
        if alike := spelled_alike(found):
            raise InputError(
                f"The labels' column {self.name!r} has {listed(alike)}. Give each "
                "class one spelling."
            )
        return found

    def forget(self, classes: Sequence[str]) -> int:
        """Makes these classes unknown, and counts their stays."""
        stays = int(pd.Series(self.text()).isin(classes).sum())
        self._text = self._text.where(~self._text.isin(classes), None)
        return stays

    def one_hot(self, classes: Sequence[str]) -> np.ndarray:
        """`[stays, classes]`, with a row of -1 for unknown."""
        self._refuse(~self._text.isin(classes), f"is none of {listed(classes)}")
        text = self.text()[:, None]
        return np.where(pd.isna(text), -1, text == np.array(classes, object))

    def _spread(self, results: pd.Series) -> np.ndarray:
        return np.append(results.to_numpy(float), np.nan)[self._codes]

    def _how(self, kind: str) -> str:
        return f" (--kinds {self.name}={kind})"

    def _refuse(self, wrong: pd.Series, problem: str) -> None:
        if len(found := np.flatnonzero(wrong & self._text.notna())):
            stay = self._ids[(self._codes == found[0]).argmax()]
            raise InputError(
                f"The label {self.name!r} of stay {stay!r}: "
                f"{listed([self._text[found[0]]])} {problem}."
            )
