"""Says which variables, at which hours, moved a model's prediction."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
from tqdm import tqdm

from keras_caps.experiments.clinical import attribution, effect_figure, prediction
from keras_caps.experiments.clinical.data import variable_profiles
from keras_caps.experiments.clinical.data.events import FrameOrPath, Tables, name_of
from keras_caps.experiments.clinical.data.own_tables import LoadedStays
from keras_caps.experiments.clinical.data.splitting import (
    SMALLEST_GROUP,
    patient_numbers,
)
from keras_caps.experiments.clinical.prediction import ModelOrPath
from keras_caps.experiments.clinical.report import figures
from keras_caps.experiments.clinical.report.sample import are_many
from keras_caps.experiments.runs.csv_files import write_csv
from keras_caps.experiments.runs.errors import InputError, listed
from keras_caps.experiments.runs.run_folder import RunFolder
from keras_caps.models.phenotyping import NAMES, WINDOW

_BY_HOUR, _BY_VARIABLE, _PICTURE = "effects.csv", "variables.csv", "effects.png"
# The pairs of random orders to draw in all. A cohort's stays divide them among
# themselves, since their sampling errors average out.
_PAIRS = 16
_ROWS_PRINTED = 10
_RARE = "(rarer variables)"


@dataclasses.dataclass(frozen=True)
class Explanation:
    """Prints as a table. The effects sum to `prediction` less `reference`.

    Attributes:
        effects: By `variable` and `hour`: the `effect`, and for one stay the `value`.
            For a cohort it is the mean over stays, and `size` that of its magnitude.
            Hours and variables that fewer than 10 patients have are pooled.
        variables: The same by variable, with the largest first.
    """

    title: str
    prediction: float
    reference: float
    effects: pd.DataFrame
    variables: pd.DataFrame
    folder: Path

    def __str__(self) -> str:
        shown = self.variables.head(_ROWS_PRINTED).to_string(
            index=False, float_format="{:.4g}".format, na_rep=""
        )
        saved = f"Saved {self.folder / _PICTURE}, {_BY_HOUR} and {_BY_VARIABLE}."
        return f"{self.title}\n\n{shown}\n\n{saved}"


def explain_model(
    model: ModelOrPath,
    events: Tables,
    out: str | os.PathLike[str],
    *,
    labels: FrameOrPath | None = None,
    label: str | None = None,
    stay: Any = None,
    sample: int = 100,
    overwrite: bool = False,
    verbose: bool = True,
    **table_options: Any,
) -> Explanation:
    """Divides a prediction among the measurements, into a table and a picture.

    A measurement's effect is its Shapley value, against a reference: the same stay
    with its common variables at their medians of training, and without its rare ones
    and its categories. It tells what the model uses, not what causes the outcome.

    Args:
        model: A model trained from tables, its `.keras` file or its run folder.
        events: As for `Cohort.from_table`, or a folder as for `Cohort.from_meds`.
        out: The folder for the results.
        labels: A table whose `id` says which stays make up the cohort, and whose
            `prediction_time`, if it has one, keeps later events out.
        label: What to explain; by default the primary label, or else the first.
        stay: The id of one stay. Without it, the cohort is explained.
        sample: Of a larger cohort, this many stays are drawn at random.
        overwrite: Replace the results that are in `out`.
        verbose: Show progress on standard error.
        **table_options: As for `predict_labels`.
    """
    prediction.refuse_to_erase(out, model, events, labels)
    model = prediction.load(model)
    about, names = model.get_layer(NAMES).about, model.get_layer(NAMES).label_names
    label = label or about.get("primary_label") or names[0]
    if label not in names:
        raise InputError(f"The model has no label {label!r}, only {listed(names)}.")
    if not isinstance(sample, int) or sample < 1:
        raise InputError(f"`sample` must be at least 1. Received: sample={sample!r}")
    if stay is not None and sample != (explain_model.__kwdefaults__ or {})["sample"]:
        raise InputError("`sample` is for a cohort, not for one stay.")
    generator, name = np.random.default_rng(0), name_of(events, labels)
    own = prediction.read_for_model(
        model, events, labels, stay=stay, drop_unknown=True, **table_options
    )
    chosen = np.sort(generator.permutation(len(own.series))[:sample])
    patients = patient_numbers(own.facts.iloc[chosen])
    if stay is None and not are_many(patients):
        raise InputError(
            f"A cohort's explanation needs the stays of {SMALLEST_GROUP} patients, so "
            "that it describes none of them. Give more stays or a larger `sample`, or "
            "explain one stay (--stay)."
        )
    outputs = _BY_HOUR, _BY_VARIABLE, _PICTURE
    settings = {"model": model.name, "data": name, "label": label}
    with RunFolder(out, settings, outputs=outputs, overwrite=overwrite) as folder:
        column, stays = names.index(label), own.series[chosen]
        found = prediction.outputs_of(model, model, stays)[0][:, column]
        each = _each_stay(model, own.take(chosen), column, generator)
        bar = tqdm(
            each, total=len(stays), leave=False, disable=None if verbose else True
        )
        tables, references = zip(*bar, strict=True)
        effects, variables = _tables(tables, patients if stay is None else None)
        title = _title(
            model, label, stay, len(stays), found.mean(), np.mean(references)
        )

        def draw() -> Any:
            return effect_figure.draw(effects, variables, stays.step, title)

        for file, table in {_BY_HOUR: effects, _BY_VARIABLE: variables}.items():
            with folder.writing(file) as path:
                write_csv(table, path)
        with folder.writing(_PICTURE) as path:
            path.write_bytes(figures.as_png(draw, name, simulated=False))
    return Explanation(
        title,
        float(found.mean()),
        float(np.mean(references)),
        effects,
        variables,
        folder.path,
    )


def _usual_values(model: keras.Model) -> np.ndarray:
    """NaN for a variable that tells something just by being there."""
    about, encoding = model.get_layer(NAMES).about, prediction.encoding_of(model)
    variables = list(about["source"]["variables"])
    common = list(about["source"].get("usual", {}).get("variables", variables))
    spread = variable_profiles.of_training(about.get("profile"), encoding)["spread"]
    has_usual = np.isin(variables, common) & ~(spread < 1e-9)
    return np.where(has_usual, variable_profiles.medians(encoding), np.float32(np.nan))


def _each_stay(
    model: keras.Model, own: LoadedStays, column: int, generator: np.random.Generator
) -> Iterator[tuple[pd.DataFrame, float]]:
    """A row for each of a stay's measurements, and its reference's prediction."""
    stays, steps = own.series, model.get_layer(WINDOW).steps
    variables, usual = stays.variables, _usual_values(model)
    is_static = np.isin(variables, list(own.static))
    # Stays that the model reads only the end of are compared by their ends.
    from_end = len(stays) > 1 and np.median(stays.lengths) > steps

    def predict(batch: np.ndarray) -> np.ndarray:
        return model.predict_on_batch(batch)[:, column]

    for i, length in enumerate(stays.lengths):
        series = stays.tail(i, steps)
        series = np.pad(series, [(steps + 1 - len(series), 0), (0, 0)])
        pairs = -(-_PAIRS // len(stays))
        found, reference = attribution.effects(predict, series, usual, pairs, generator)
        row, channel, value = stays.measured(i)
        hour = (row - (length - 1) * from_end) * stays.step
        table = {
            "variable": np.array(variables, object)[channel],
            "hour": np.where(is_static[channel], np.nan, hour.round(6)),
            "value": value,
            "effect": found[np.maximum(row - (length - steps - 1), 0), channel],
        }
        yield pd.DataFrame(table), reference


def _tables(
    stays: tuple[pd.DataFrame, ...], patients: np.ndarray | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The effects by hour and by variable, of a cohort's `patients` or of one stay."""
    rows = pd.concat(stays, keys=range(len(stays)), names=["stay", None]).reset_index(0)
    if patients is not None:
        rows = _pooled(rows.reset_index(drop=True), patients)

    def means(table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
        both = table.assign(size=table["effect"].abs())
        totals = both.groupby(keys, dropna=False)[["effect", "size"]].sum()
        return (totals / len(stays)).reset_index()

    by_hour = means(rows, ["variable", "hour"])
    totals = rows.groupby(["stay", "variable"])["effect"].sum().reset_index()
    variables = means(totals, ["variable"]).set_index("variable")
    strongest = by_hour.loc[by_hour.groupby("variable")["size"].idxmax()]
    variables["strongest_hour"] = strongest.set_index("variable")["hour"]
    variables = variables.sort_values("size", ascending=False).reset_index()
    if patients is not None:
        return by_hour, variables
    own = stays[0].sort_values(["variable", "hour"], ignore_index=True)
    then = own.rename(columns={"hour": "strongest_hour", "value": "value_then"})
    return own, variables.drop(columns="size").merge(then.drop(columns="effect"))


def _pooled(rows: pd.DataFrame, patients: np.ndarray) -> pd.DataFrame:
    """Gives measurements that few patients share the variable and hour of a group."""
    rows = rows.assign(patient=patients[rows["stay"]])
    is_rare = rows.groupby("variable")["patient"].transform("nunique") < SMALLEST_GROUP
    rows.loc[is_rare, ["variable", "hour"]] = _RARE, np.nan
    for _, of_variable in rows.dropna(subset="hour").groupby("variable"):
        # Consecutive hours join a group until it has enough patients.
        groups: list[list[int]] = [[]]
        for _, of_hour in of_variable.groupby("hour"):
            groups[-1].extend(of_hour.index)
            if are_many(rows.loc[groups[-1], "patient"].to_numpy()):
                groups.append([])
        groups[-2].extend(groups[-1])
        for group in groups[:-1]:
            middle = rows.loc[group, "hour"].quantile(0.5, interpolation="lower")
            rows.loc[group, "hour"] = middle
    return rows


def _title(
    model: keras.Model, label: str, stay: Any, stays: int, found: Any, reference: Any
) -> str:
    kinds = prediction.kinds_of(model)
    what = "prediction" if kinds.is_number[kinds.names.index(label)] else "risk"
    who = f"Mean of {stays:,} stays" if stay is None else f"Stay {figures.short(stay)}"
    return (
        f"{who}: the {what} of {figures.short(label)} is {found:.3g}, "
        f"and {reference:.3g} with usual values"
    ) + f"\n{prediction.OF_SIMULATED}" * bool(
        prediction.about_of(model).get("simulated")
    )
