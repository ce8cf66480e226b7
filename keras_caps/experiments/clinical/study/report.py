"""Lays the study out as one HTML page that needs no other file."""

import base64
import html
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical import scores
from keras_caps.experiments.clinical.cohort import Cohort
from keras_caps.experiments.clinical.earlier_runs import RECALIBRATED
from keras_caps.experiments.clinical.phenotyping import SIMULATED
from keras_caps.experiments.clinical.study.analysis import (
    SMALLEST_GROUP,
    headline_targets,
)
from keras_caps.experiments.clinical.study.hard_cases import COMBINATIONS, TENTH
from keras_caps.experiments.runs.run_folder import versions
from keras_caps.models.summaries import SUMMARIES

Tables = Mapping[str, pd.DataFrame]

_METRICS = {"auroc": "AUROC", "auprc": "AUPRC", "brier": "Brier score"}
_MODELS = {
    "spectral": "spectral capsules",
    "em": "EM capsules",
    "gru": "two GRU layers in place of the convolutions, and no capsules",
    "conv": "the same network with the capsules taken out",
    "logistic": "logistic regression on the hand-made features, fitted once",
    "no-skip": "spectral capsules without the skip connection",
    "spread": "spectral capsules trained with the spread loss, which weighs all labels "
    "alike and does not aim at calibrated risks",
    "dynamic": "capsules with dynamic routing",
    "agglomerative": "capsules with agglomerative routing",
}
_HARD_CASES = {
    COMBINATIONS: (
        "Combinations that training lacked",
        "Training and validation have only stays with at most one label. A label's "
        "test cases are those in stays with two or more, against all stays without it.",
    ),
    TENTH: (
        "A tenth of the data",
        "Each seed draws a tenth of the training and validation stays, the same for "
        "all models. Ten times the epochs are allowed, and nothing is tuned again.",
    ),
}
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: white;
       max-width: 70rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
p, ul { max-width: 50rem }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccc }
img { max-width: 100%; max-height: 50rem }
.table { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .7rem; text-align: left; border-bottom: 1px solid #e3e3e3 }
thead th { border-bottom: 2px solid #999; vertical-align: bottom }
.numbers td + td { white-space: nowrap }
.warning { background: #fff4d6; border-left: 4px solid #c98a00; padding: .6rem 1rem }
"""


def page(
    cohort: Cohort,
    tables: Tables,
    images: Mapping[str, bytes],
    settings: Mapping[str, Any],
) -> str:
    title = html.escape(f"Spectral capsules on {cohort.name}")
    parts = [
        *_opening(cohort, tables, settings),
        *_scores(cohort, tables),
        *_hard_cases(cohort, tables, settings),
        *_training(tables, images, settings),
        *_calibration(cohort, tables, images, settings),
        *_poses(cohort, tables, images, settings),
        *_appendix(cohort, tables, settings),
    ]
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{title}</title>\n<style>{_STYLE}</style>\n<h1>{title}</h1>\n"
        + "\n".join(parts)
        + "\n</html>\n"
    )


def _opening(
    cohort: Cohort, tables: Tables, settings: Mapping[str, Any]
) -> Iterator[str]:
    stays = cohort.describe()["stays"]
    if cohort.simulated:
        yield _text(SIMULATED, "p class=warning")
    if stays["test"] < 200 or settings["seeds"] < 3:
        yield _text(
            f"With {stays['test']:,} test stays and {settings['seeds']} seed(s), this "
            "study shows that the pipeline runs. Do not rely on its verdicts.",
            "p class=warning",
        )
    if diverged := tables["runs"]["diverged"].sum():
        yield _text(
            f"{diverged} run(s) diverged. Each counts with its best earlier epoch or, "
            "if it had none, as predicting the label frequencies.",
            "p class=warning",
        )
    yield _text(
        f"{stays['train']:,} training, {stays['validation']:,} validation and "
        f"{stays['test']:,} test stays, with {len(cohort.channel_names)} channels and "
        f"{len(cohort.label_names)} label(s). A figure is the mean over "
        f"{settings['seeds']} seed(s). In brackets is its 95% percentile interval from "
        f"{settings['resamples']:,} bootstrap samples, which resample both stays and "
        "seeds. The intervals take stays as independent, and are not corrected for "
        "multiple comparisons."
    )
    yield _text("The paper's claims", "h2")
    yield _text(
        "The claims are those of Bahadori, Spectral Capsule Networks (2018). One held "
        "if the paired interval of its measure lies above 0, and did not hold if it "
        "lies below. The claim on poses held if every seed's share of significant "
        "correlations is above 5% and above every shuffled share."
    )
    yield _table(tables["verdicts"].rename(columns=str.capitalize), "words")
    yield _text(
        "For reference, the paper gives micro AUROCs on MIMIC-III of 0.8050 for "
        "spectral capsules, 0.8017 for EM capsules and 0.8002 for a GRU, and 47.40% "
        "significant correlations. Those figures are the paper's, not this study's."
    )


def _scores(cohort: Cohort, tables: Tables) -> Iterator[str]:
    leading = [*headline_targets(cohort), scores.MACRO]

    def headline(table: pd.DataFrame, rows: str, form: str) -> pd.DataFrame:
        table = pd.concat(table[table["target"] == target] for target in leading)
        table = table[table["metric"] != "brier"]
        heading = table["target"] + ": " + table["metric"].map(_METRICS)
        return _grid(table.assign(heading=heading), rows, "heading", form)

    yield _text("Test scores", "h2")
    yield _table(headline(tables["scores"], "model", ".3f"))
    models = tables["scores"]["model"].unique()
    named = {model: f"{model} routing" for model in models} | _MODELS
    items = (_text(f"{model}: {named[model]}", "li") for model in models)
    yield f"<ul>{''.join(items)}</ul>"
    against = tables["differences"].query("first == 'spectral'")
    if not against.empty:
        yield _text("Spectral capsules less each other model", "h3")
        yield _text("Above 0, spectral capsules are ahead. The intervals are paired.")
        against = against.rename(columns={"second": "model"})
        yield _table(headline(against, "model", "+.3f"))


def _hard_cases(
    cohort: Cohort, tables: Tables, settings: Mapping[str, Any]
) -> Iterator[str]:
    if "hard_cases" not in tables:
        return
    yield _text("Hard cases", "h2")
    yield _text(
        "These claims are not the paper's. One held if spectral capsules lead "
        "every baseline in macro AUROC. The figures are AUROCs, over "
        f"{min(settings['seeds'], settings['hard_seeds'])} seed(s)."
    )
    leading = [*headline_targets(cohort), scores.MACRO]
    auroc = tables["hard_cases"].query("metric == 'auroc'")
    for case, rows in auroc[auroc["target"].isin(leading)].groupby("case", sort=False):
        title, design = _HARD_CASES[str(case)]
        yield _text(title, "h3")
        yield _text(design)
        yield _table(_grid(rows, "model", "target", ".3f"))
        rows = rows[rows["model"] != "spectral"]
        lead = rows.assign(
            value=rows["lead"], low=rows["lead_low"], high=rows["lead_high"]
        )
        yield _text("Spectral capsules less each baseline, with paired intervals:")
        yield _table(_grid(lead, "model", "target", "+.3f"))


def _training(
    tables: Tables, images: Mapping[str, bytes], settings: Mapping[str, Any]
) -> Iterator[str]:
    if "convergence" in images:
        yield _text("Convergence", "h2")
        yield _text(
            f"All models start at a learning rate of {settings['learning_rate']:g}. "
            "The test curves follow the model chosen so far on validation data, and "
            "their bands are one standard deviation over bootstrap samples of the test "
            "stays. The training loss is the mean over an epoch, with dropout, and its "
            "band is one standard deviation over seeds. Both losses are cross-entropy, "
            "weighted as in training. Time includes tracing in the first epoch, and "
            "leaves out validation. On a busy machine, go by CPU time."
        )
        yield _image(images["convergence"], "Losses and AUROC by batches and by time")
    if "sweep" in images:
        yield _text("Learning rates", "h2")
        yield _text(
            f"The lowest validation loss within {settings['sweep_epochs']} epoch(s). "
            "The sweep never sees the test split. A run that diverges at once counts "
            "as predicting the label frequencies."
        )
        yield _image(images["sweep"], "Validation loss by learning rate")
        sweep = tables["sweep"]
        shown = sweep[["model", "learning_rate", "seeds", "diverged"]].astype(str)
        yield _table(_titled(shown.assign(validation_loss=_intervals(sweep, ".3f"))))


def _calibration(
    cohort: Cohort,
    tables: Tables,
    images: Mapping[str, bytes],
    settings: Mapping[str, Any],
) -> Iterator[str]:
    brier = tables["scores"].query("metric == 'brier'")
    brier = pd.concat(brier[brier["target"] == t] for t in headline_targets(cohort))
    yield _text("Calibration", "h2")
    if settings.get(RECALIBRATED):
        yield _text(
            "Every model is recalibrated on the validation split. Only the curves of "
            "convergence, its claim and the sweep are from before that step."
        )
    yield _text("Predicted over observed cases. The ideal is 1.")
    ratios = tables["calibration"].rename(columns={"target": "label"})
    yield _table(_grid(ratios, "label", "model", ".2f"))
    yield _text("The Brier score is the mean squared error of a risk. Lower is better.")
    yield _table(_grid(brier, "model", "target", ".4f"))
    if "reliability" in images:
        yield _text("Each point is a bin of equal size. The dotted line is the ideal.")
        yield _image(images["reliability"], "Observed share by predicted risk")

    yield _text("Age and sex", "h2")
    yield _text(
        f"Groups of fewer than {SMALLEST_GROUP} test stays are left out."
        if cohort.demographics
        else "The data gives neither age nor sex."
    )
    auroc = tables["subgroups"].query("metric == 'auroc'")
    for target, rows in auroc.groupby("target", sort=False):
        group = rows["group"] + rows["stays"].map(" ({:,} stays)".format)
        yield _text(f"{target}: AUROC", "h3")
        yield _table(_grid(rows.assign(group=group), "model", "group", ".3f"))


def _poses(
    cohort: Cohort,
    tables: Tables,
    images: Mapping[str, bytes],
    settings: Mapping[str, Any],
) -> Iterator[str]:
    yield _text("Poses", "h2")
    if "poses" not in images:
        yield _text("There are no continuous variables, or too few test stays.")
        return
    variables, dim = len(cohort.continuous), settings["capsule_dim"]
    yield _text(
        f"Each of {variables} continuous variables gives {len(SUMMARIES)} features "
        f"({', '.join(SUMMARIES)}), from the values observed in a test stay's last "
        f"{settings['steps']} steps. A stay with too few is left out for that feature. "
        f"Each feature is tested for Spearman correlation with each of the {dim} pose "
        "dimensions of every spectral output capsule. Bonferroni's correction at 5% is "
        f"over one capsule's tests, at most {variables * len(SUMMARIES) * dim:,}. The "
        "share grows with the number of stays, so judge it by the two controls: the "
        "same network before training, and trained poses dealt to the wrong patients."
    )
    found = tables["pose_shares"].groupby("condition", sort=False)
    shares = {
        "Significant": found["share"].mean().map("{:.1%}".format),
        "Lowest seed": found["share"].min().map("{:.1%}".format),
        "Highest seed": found["share"].max().map("{:.1%}".format),
        "Mean absolute correlation": found["mean_size"].mean().map("{:.3f}".format),
    }
    yield _table(pd.DataFrame(shares).reset_index(names="Poses"))
    yield _text(
        "The maps are of the first seed. In the upper one, a variable's columns are "
        "its features in the order above. Grey is undefined."
    )
    yield _image(images["poses"], "Correlations of poses with clinical features")


def _appendix(
    cohort: Cohort, tables: Tables, settings: Mapping[str, Any]
) -> Iterator[str]:
    yield _text("Label by label", "h2")
    yield _text(
        "A label with no positive or no negative test case is undefined, and the macro "
        "average leaves it out. AUPRC is average precision."
    )
    each = tables["scores"][~tables["scores"]["target"].isin(scores.AVERAGES)]
    for metric in ("auroc", "auprc"):
        rows = each[each["metric"] == metric].rename(columns={"target": "label"})
        grid = _grid(rows, "label", "model", ".3f")
        grid.insert(1, "Positives", (cohort.test.labels > 0).sum(axis=0))
        yield _text(_METRICS[metric], "h3")
        yield _table(grid)
    yield _text("Runs and settings", "h2")
    runs = tables["runs"].round({"seconds": 1, "cpu_seconds": 1})
    yield _table(_titled(runs.round(4)))
    for facts in (settings, versions()):
        yield _text("; ".join(f"{name}: {value}" for name, value in facts.items()))


def _text(text: str, tag: str = "p") -> str:
    return f"<{tag}>{html.escape(text)}</{tag.split()[0]}>"


def _image(png: bytes, description: str) -> str:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<img alt="{html.escape(description)}" src="{source}">'


def _table(table: pd.DataFrame, kind: str = "numbers") -> str:
    with pd.option_context("display.max_colwidth", None):
        markup = table.to_html(index=False, border=0, escape=True, na_rep="undefined")
    return f'<div class="table {kind}">{markup}</div>'


def _titled(table: pd.DataFrame) -> pd.DataFrame:
    def title(name: str) -> str:
        return name.replace("_", " ").capitalize() if name.islower() else name

    return table.rename(columns=title)


def _intervals(table: pd.DataFrame, form: str) -> list[str]:
    rows = table[["value", "low", "high"]].to_numpy(float)
    return [
        "undefined"
        if np.isnan(low)
        else f"{value:{form}} ({low:{form}}, {high:{form}})"
        for value, low, high in rows
    ]


def _grid(table: pd.DataFrame, rows: str, columns: str, form: str) -> pd.DataFrame:
    """Intervals by `rows` and `columns`, each in order of first appearance."""
    cells = table.assign(cell=_intervals(table, form))
    grid = cells.pivot(index=rows, columns=columns, values="cell")
    grid = grid.loc[table[rows].unique(), table[columns].unique()]
    return grid.rename_axis(columns=None).reset_index(
        names=rows.capitalize(), allow_duplicates=True
    )
