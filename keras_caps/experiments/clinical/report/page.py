"""Writes the report about a cohort: a page, with its tables and figures beside it."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.data.own_tables import WHOLE_STAYS
from keras_caps.experiments.clinical.data.splitting import SMALLEST_GROUP
from keras_caps.experiments.clinical.report import description, figures, markup
from keras_caps.experiments.clinical.report.assessment import Assessment
from keras_caps.experiments.clinical.report.description import number
from keras_caps.experiments.clinical.report.markup import table, text
from keras_caps.experiments.clinical.report.sample import SIMULATED, Sample
from keras_caps.experiments.runs.csv_files import write_csv
from keras_caps.experiments.runs.run_folder import RunFolder, versions

REPORT = "report.html"
_ASSESSED = (
    "performance", "calibration_bins", "decision_curve", "at_threshold",
    "subgroup_scores", "existing_scores",
)  # fmt: skip
_DESCRIBED = ("cohort", "flow", "variables")
OUTPUTS = (
    REPORT,
    *(f"{name}.csv" for name in (*_DESCRIBED, *_ASSESSED)),
    "calibration_bins.png",
    "decision_curve.png",
)
_METRICS = {
    "auroc": "AUROC",
    "auprc": "AUPRC",
    "brier": "Brier score",
    "accuracy": "Accuracy",
    "mae": "Mean absolute error",
    "rmse": "Root mean squared error",
    "spearman": "Rank correlation",
    "predicted_over_observed": "Predicted over observed",
    "calibration_slope": "Slope",
    "flagged": "Flagged",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "Positive predictive value",
    "npv": "Negative predictive value",
}
_OF_CALIBRATION = ("predicted_over_observed", "calibration_slope")
# A label with fewer cases gives intervals too wide for most uses.
_FEW_CASES = 100

Tables = Mapping[str, pd.DataFrame]


def write_report(
    folder: RunFolder,
    assessment: Assessment,
    means: np.ndarray,
    *,
    method: Sequence[str],
    warnings: Sequence[str] = (),
    shifts: pd.DataFrame | None = None,
    further: Iterable[str] = (),
) -> dict[str, Any]:
    """Returns what `metrics.json` gains: the intervals, and the existing scores.

    Args:
        folder: Where to write.
        assessment: The cohort and its predictions.
        means: `variable_profiles.stay_means` of the whole cohort.
        method: Paragraphs on how the predictions came about.
        warnings: What the reader must know first.
        shifts: How the variables differ from those of the model's training.
        further: The markup of more sections.
    """
    sample = assessment.sample
    tables = {name: getattr(assessment, name)() for name in _ASSESSED}
    gained = _for_metrics(tables)
    estimates = tables["performance"].select_dtypes("floating").columns
    is_hidden = tables["performance"]["label"].isin(assessment.too_few())
    tables["performance"].loc[is_hidden, estimates] = np.nan
    tables["flow"] = description.flow(sample)
    tables["cohort"] = description.characteristics(sample)
    tables["variables"] = description.variables(sample, means)
    if shifts is not None:
        tables["shifts"] = shifts
    if tables["existing_scores"].empty:
        del tables["existing_scores"]
    for name, found in tables.items():
        with folder.writing(f"{name}.csv") as path:
            write_csv(found, path)

    numbers = [sample.kinds.names[i] for i in sample.kinds.numbers]
    images = {}
    drawings: dict[str, Any] = {
        "calibration_bins": functools.partial(figures.calibration, numbers=numbers),
        "decision_curve": figures.decision_curve,
    }
    for name, draw in drawings.items():
        if not tables[name].empty:
            drawing = functools.partial(draw, tables[name])
            images[name] = figures.as_png(drawing, sample.name, sample.simulated)
            with folder.writing(f"{name}.png") as path:
                path.write_bytes(images[name])

    parts = [
        *map(markup.warning, [*_cautions(assessment), *warnings]),
        *map(text, method),
        *_cohort(sample, tables),
        *_scores(assessment, tables),
        *_existing_scores(tables),
        *_calibration(assessment, tables, images),
        *_decisions(assessment, tables, images),
        *_subgroups(assessment, tables),
        *_shifts(tables),
        *_missing(sample, tables),
        *further,
        text("Settings", "h2"),
        *(
            text("; ".join(f"{k}: {v}" for k, v in facts.items() if v is not None))
            for facts in (folder.settings, versions())
        ),
    ]
    with folder.writing(REPORT) as path:
        path.write_text(markup.document(f"Report on {sample.name}", parts), "utf-8")
    return gained


def _for_metrics(tables: Tables) -> dict[str, Any]:
    intervals: dict[str, Any] = {}
    for row in tables["performance"].itertuples():
        of_label = intervals.setdefault(row.model, {}).setdefault(row.label, {})
        of_label[row.metric] = {"value": row.value, "low": row.low, "high": row.high}
    existing = tables["existing_scores"].to_dict("records")
    return {"intervals": intervals} | (
        {"existing_scores": existing} if existing else {}
    )


def _cautions(assessment: Assessment) -> Iterator[str]:
    sample, kinds = assessment.sample, assessment.kinds
    if sample.simulated:
        yield SIMULATED
    yield from description.leak_warnings(sample.source)
    sides = [(assessment.labels == answer).sum(axis=0) for answer in (0, 1)]
    cases = np.where(kinds.is_number, assessment.known.sum(axis=0), np.minimum(*sides))
    if few := [kinds.names[i] for i in sample.columns if cases[i] < _FEW_CASES]:
        names = "; ".join(few[:5]) + f"; and {len(few) - 5} more" * (len(few) > 5)
        yield (
            f"Among the scored stays there are fewer than {_FEW_CASES} cases, or "
            f"non-cases, of: {names}. Go by the intervals."
        )


def _cohort(sample: Sample, tables: Tables) -> Iterator[str]:
    yield text("Who is in the cohort", "h2")
    if "dataset" in sample.source:
        yield text("The dataset's own rules chose the stays: see keras-caps prepare.")
    else:
        yield table(tables["flow"])
    yield from (text(note) for note in sample.notes if note != WHOLE_STAYS)
    yield text("Characteristics", "h3")
    yield text(
        "Counts of stays with their share, or medians with their quartiles. Nothing "
        f"here describes fewer than {SMALLEST_GROUP} patients: a row is not divided by "
        "split if that would give a smaller count away."
    )
    yield table(tables["cohort"])


def _cells(rows: pd.DataFrame, sign: str = "") -> pd.DataFrame:
    """Adds each row's `cell` and `score`, as they are shown."""
    cells = []
    for row in rows.itertuples():
        digits = 2 if row.metric in _OF_CALIBRATION else 3
        if row.metric in ("mae", "rmse") and 1e-4 < (size := abs(row.high)) < np.inf:
            digits = int(np.clip(2 - np.floor(np.log10(size)), 0, 6))
        cells.append(markup.estimate(row.value, row.low, row.high, f"{sign}.{digits}f"))
    shown = pd.Series(cells, rows.index, object)
    return rows.assign(cell=shown, score=rows["metric"].map(_METRICS))


def _shown(assessment: Assessment, rows: pd.DataFrame, sign: str = "") -> str:
    rows = _cells(rows, sign)
    rows.loc[rows["label"].isin(assessment.too_few()), "cell"] = "too few cases"
    return table(markup.grid(rows, ["label", "score"], "model"), keys=2)


def _scores(assessment: Assessment, tables: Tables) -> Iterator[str]:
    found = tables["performance"]
    found = found[~found["metric"].isin(_OF_CALIBRATION)]
    unit = "patients" if "patient" in assessment.sample.stays else "stays"
    yield text("Scores", "h2")
    yield text(
        f"On {description.count(assessment.patients)} stays. In brackets is the 95% "
        f"percentile interval from {assessment.resamples:,} bootstrap samples of the "
        f"{unit}. It does not cover the randomness of training, and is not corrected "
        "for multiple comparisons. For the Brier score and the errors, lower is better."
        + " The data names no patients, so stays are taken as independent."
        * (unit == "stays")
    )
    yield _shown(assessment, found)
    leads = found[found["metric"].isin(("auroc", "accuracy", "mae"))]
    leads = leads[leads["model"] != assessment.model]
    if not leads.empty:
        yield text(f"{assessment.model.capitalize()}, less each other model", "h3")
        yield text("The intervals are paired. One that holds 0 shows no difference.")
        yield _shown(assessment, _leads(leads), "+")


def _existing_scores(tables: Tables) -> Iterator[str]:
    if (found := tables.get("existing_scores")) is None:
        return
    yield text("Against existing scores", "h2")
    for name, rows in found.groupby("score", sort=False):
        first = rows.iloc[0]
        yield text(f"{name}, for {first['label']}", "h3")
        if np.isnan(first["value"]):
            yield text("Too few of the stays that have it are cases, or are not.")
            continue
        yield text(
            f"On the {first['stays']:,.0f} scored stays that have it. The intervals of "
            "the leads are paired, and one that holds 0 shows no difference."
        )
        leads = _cells(_leads(rows), "+")["cell"].where(rows["lead"].notna(), "")
        shown = {
            "Model": rows["model"],
            _METRICS[first["metric"]]: _cells(rows)["cell"],
        }
        yield table(pd.DataFrame(shown | {f"Lead over {name}": leads}))


def _leads(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(value=rows["lead"], low=rows["lead_low"], high=rows["lead_high"])


def _too_few() -> str:
    return text(f"No label has the {SMALLEST_GROUP} cases and non-cases that it takes.")


def _calibration(
    assessment: Assessment, tables: Tables, images: Mapping[str, bytes]
) -> Iterator[str]:
    yield text("Calibration", "h2")
    found = tables["performance"]
    if not (found := found[found["metric"].isin(_OF_CALIBRATION)]).empty:
        yield text(
            "Both figures are 1 for a calibrated model. With more cases predicted "
            "than observed, the risks are too high. With a slope under 1, they are "
            "too extreme."
        )
        yield _shown(assessment, found)
    if "calibration_bins" in images:
        yield text("Each point is a bin of equal size. The dotted line is the ideal.")
        yield markup.image(images["calibration_bins"], "Observed by predicted")
    elif found.empty:
        yield _too_few()


def _decisions(
    assessment: Assessment, tables: Tables, images: Mapping[str, bytes]
) -> Iterator[str]:
    if not assessment.kinds.risks:
        return
    yield text("Acting on a risk", "h2")
    found = tables["at_threshold"]
    if found.empty and "decision_curve" not in images:
        yield _too_few()
        return
    if "decision_curve" in images:
        yield text("Decision curve", "h3")
        yield text(
            "Net benefit is the share of stays that are rightly flagged, less the "
            "share wrongly flagged times the threshold's odds. A model helps at the "
            "thresholds where it lies above treating everyone and treating no one."
        )
        yield markup.image(images["decision_curve"], "Net benefit by threshold")
    yield text("At the threshold", "h3")
    if found.empty:
        yield text("The model holds no threshold. Give one with --threshold.")
        return
    yield text(
        "A stay is flagged if its risk reaches the threshold. Unless one was chosen "
        "(--threshold), that is the label's frequency where the model was trained."
    )
    found = _cells(found)
    found["label"] += found["threshold"].map(", from {:g}".format)
    found.loc[found["value"].isna(), "cell"] = "too few stays"
    yield table(markup.grid(found, ["label", "score"], "model"), keys=2)


def _subgroups(assessment: Assessment, tables: Tables) -> Iterator[str]:
    yield text("Subgroups", "h2")
    if (found := tables["subgroup_scores"]).empty:
        yield text(f"The data gives no subgroup of {SMALLEST_GROUP} scored patients.")
        return
    yield text(
        f"These are the scores of the {assessment.model}. A subgroup gets none unless "
        f"{SMALLEST_GROUP} of its patients have the label and {SMALLEST_GROUP} do not."
    )
    for label, rows in _cells(found).groupby("label", sort=False):
        rows.loc[rows["value"].isna(), "cell"] = "too few cases"
        grid = markup.grid(rows, ["group"], "score")
        sizes = rows.drop_duplicates("group")
        grid.insert(1, "Stays", [f"{count:,}" for count in sizes["stays"]])
        if sizes["cases"].notna().any():
            grid.insert(2, "Cases", [_share(n, ",.0f") for n in sizes["cases"]])
        yield text(str(label), "h3")
        yield table(grid)


def _share(value: float, form: str = ".1%") -> str:
    return "" if np.isnan(value) else format(value, form)


def _shifts(tables: Tables) -> Iterator[str]:
    if (found := tables.get("shifts")) is None:
        return
    shifted = found[found["has_shifted"]]
    yield text("Which variables have shifted", "h2")
    yield text(
        f"{len(shifted):,} of {len(found):,} differ from the model's training stays by "
        f"over {description.NOTABLE_SHIFT} standard deviations, and by more than "
        "chance would give. The shift in values is that of the stays' means, as "
        "normal scores. The shift in measuring is Cohen's h of the share of "
        "stays that have the variable. Look for another unit, or another habit of "
        "ordering tests. All are in shifts.csv."
    )
    signed = functools.partial(_share, form="+.2f")
    columns: dict[str, tuple[str, Any]] = {
        "variable": ("Variable", str),
        "median_in_training": ("Median in training", number),
        "median": ("Median here", number),
        "shift_in_values": ("Shift in values", signed),
        "measured_in_training": ("Stays with it in training", _share),
        "measured": ("Stays with it here", lambda s: _share(s) or description.FEW),
        "shift_in_measuring": ("Shift in measuring", signed),
    }
    if not shifted.empty:
        shown = {title: shifted[k].map(show) for k, (title, show) in columns.items()}
        yield table(pd.DataFrame(shown))


def _missing(sample: Sample, tables: Tables) -> Iterator[str]:
    yield text("What is missing", "h2")
    found = tables["variables"]
    if not sample.continuous:
        yield text("The data does not say which values were measured.")
        return
    rare = len(sample.continuous) - len(found)
    yield text(
        "The share of all stays in which the model finds no value of a variable, or "
        "not that category; and the median and quartiles of the other stays' means."
        + f" Fewer than {SMALLEST_GROUP} patients have each of {rare:,} more."
        * (rare > 0)
    )
    quartiles = [
        "" if np.isnan(row[0]) else "{} ({} to {})".format(*map(number, row))
        for row in found.iloc[:, 2:].to_numpy(float)
    ]
    missing = [
        _share(share) or f"{description.FEW} patients" for share in found["missing"]
    ]
    shown = {"Variable": found["variable"], "Without it": missing}
    yield table(pd.DataFrame(shown).assign(Values=quartiles))
