"""What the cells of a column of labels mean: yes or no, a class, or a number."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.data import event_columns
from keras_caps.experiments.clinical.data.label_kinds import CLASS, NUMBER
from keras_caps.experiments.runs.errors import InputError, listed

YES_NO = "yes-no"
MAX_CLASSES = 50
_ANSWERS = {"yes": 1, "y": 1, "true": 1, "no": 0, "n": 0, "false": 0}
# Up to this many different whole numbers may as well be codes.
_FEW = 10
_LIKE_AN_ID = re.compile(r"(.*[\W_]|patient|subject|stay|hadm|record)id|mrn", re.I)


class LabelCells:
    """One column of a table of labels, whose index holds the stays' ids."""

    def __init__(self, column: pd.Series) -> None:
        self.name, self._ids = str(column.name), column.index
        if column.dtype.kind in "mM":
            raise InputError(
                f"The labels' column {self.name!r} holds times. Give a length as a "
                f"number, or leave the column out{self._how('ignore')}."
            )
        self._codes, cells = pd.factorize(column)
        text = [event_columns.stay_name(cell) for cell in cells]
        words = {t.lower() for t in text if event_columns.is_category(t)}
        # Beside "Mild" and "Severe" it is a class, and not Python's word for empty.
        kept = "None" if words - _ANSWERS.keys() else None
        self._text = pd.Series(
            [None if t != kept and event_columns.is_empty(t) else t for t in text],
            dtype=object,
        )
        numbers = pd.to_numeric(self._text, errors="coerce").astype(float)
        self._numbers = numbers.where(numbers.abs() <= np.finfo("float32").max)
        answers = self._text.map(lambda t: _ANSWERS.get(str(t).lower())).astype(float)
        self._answers = answers.fillna(numbers.where(numbers.isin((-1, 0, 1))))

    def kind(self) -> str:
        """The kind that the cells leave no doubt of."""
        given = self._text.notna()
        answers, numbers = self._answers[given], self._numbers[given]
        if answers.notna().all():
            return YES_NO
        if _LIKE_AN_ID.fullmatch(self.name.strip()):
            raise InputError(
                f"The labels' column {self.name!r} looks like an id. Call it 'patient' "
                f"if it names the patient, or leave it out{self._how('ignore')}."
            )
        if numbers.isna().all() and answers.isna().all():
            is_word = self._text.map(lambda t: event_columns.is_category(str(t)))
            self._refuse(
                ~is_word.astype(bool) & (self._text != "None"),
                "is not a plain number, such as 1234.5. Mend it, or say that these are "
                f"classes{self._how(CLASS)}",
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
        if alike := event_columns.spelled_alike(found):
            raise InputError(
                f"The labels' column {self.name!r} has {listed(alike)}. Give each "
                "class one spelling."
            )
        return found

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
