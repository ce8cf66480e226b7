"""The main scores of `metrics.json`, as lines for a terminal."""

from collections.abc import Mapping
from typing import Any

from keras_caps.experiments.clinical.report.risks import RATIO
from keras_caps.experiments.clinical.report.sample import SIMULATED
from keras_caps.experiments.clinical.report.scores import MACRO, MICRO

_SHOWN = {
    "auroc": "AUROC",
    RATIO: "predicted/observed",
    "accuracy": "accuracy",
    "mae": "mean abs. error",
}
_SHOWN_BESIDE = {"auroc": "AUROC", "spearman": "rank correlation"}


def of_run(metrics: Mapping[str, Any]) -> list[str]:
    """The test scores, beside those of a constant prediction."""
    test, baseline = metrics["test"], metrics["label_frequency_baseline"]
    lines = _of_risks(test, baseline) if test["labels"] else []
    for kind, key in ("classes", "accuracy"), ("numbers", "mae"):
        for name, row in test.get(kind, {}).items():
            found, usual = _shown(row[key]), _shown(baseline[kind][name][key])
            lines.append(f"{name}: {_SHOWN[key]} {found}, baseline {usual}")
    median = ", or a number's median," * ("numbers" in test)
    lines += ["", f"The baseline predicts each label's frequency{median} in training."]
    if test["labels"]:
        lines.append("The predicted number of positives is the sum of the risks.")
    if any(row["auroc"] is None for row in test["labels"].values()):
        lines.append(
            "A label with no positive or no negative test case is undefined, "
            "and the macro average leaves it out."
        )
    return lines + [SIMULATED] * metrics["data"]["simulated"]


def _of_risks(test: Mapping[str, Any], baseline: Mapping[str, Any]) -> list[str]:
    rows = [
        (MICRO, test["micro"], baseline["micro"]),
        (MACRO, test["macro"], baseline["macro"]),
        *((k, row, baseline["labels"][k]) for k, row in test["labels"].items()),
    ]
    width = max(len(name) for name, *_ in rows)

    def line(name: str, *cells: Any) -> str:
        return name.ljust(width) + "".join(f"{cell:>11}" for cell in cells)

    lines = [
        line("", "AUROC", "baseline", "AUPRC", "baseline", "positives", "predicted")
    ]
    for name, *pair in rows:
        cells = [_shown(row[key]) for key in ("auroc", "auprc") for row in pair]
        if ratio := pair[0].get(RATIO):
            cases = [pair[0]["positives"], round(ratio * pair[0]["positives"])]
        else:
            cases = [pair[0].get("positives", "")]
        lines.append(line(name, *cells, *cases).rstrip())
    return lines


def _shown(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.3f}"


def of_intervals(metrics: Mapping[str, Any]) -> list[str]:
    """A block for each label, with a row for each model."""
    models = metrics["intervals"]
    width, lines = max(map(len, models)), []
    for label, scores in next(iter(models.values())).items():
        names = [name for name in _SHOWN if name in scores]
        lines.append(label)
        rows = {"": [_SHOWN[name] for name in names]}
        rows |= {m: [_cell(of[label][n]) for n in names] for m, of in models.items()}
        for model, cells in rows.items():
            shown = "".join(f"  {cell:<23}" for cell in cells)
            lines.append(f"  {model:<{width}}{shown}".rstrip())
    for row in metrics.get("existing_scores", ()):
        if row["lead"] is None:
            score = f"{row['model']} for {row['label']}"
            lines.append(f"{score}: {_SHOWN_BESIDE[row['metric']]} {_cell(row)}")
        else:
            lead = {
                "value": row["lead"],
                "low": row["lead_low"],
                "high": row["lead_high"],
            }
            lines.append(f"  {row['model']:<{width}}  leads it by {_cell(lead, '+')}")
    lines.append("In brackets are 95% intervals.")
    return lines + [SIMULATED] * metrics["data"]["simulated"]


def _cell(estimate: Mapping[str, Any], sign: str = "") -> str:
    figures = [estimate[name] for name in ("value", "low", "high")]
    if None in figures:
        return "undefined"
    return "{} ({}, {})".format(*(format(x, f"{sign}.3f") for x in figures))
