"""The study's section of the report about a cohort."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from keras_caps.experiments.clinical.data.cohort import Cohort
from keras_caps.experiments.clinical.data.splitting import SMALLEST_GROUP, patients_in
from keras_caps.experiments.clinical.report import description, markup, scores
from keras_caps.experiments.clinical.study.analysis import headline_targets
from keras_caps.experiments.clinical.study.hard_cases import COMBINATIONS, TENTH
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


def claims(
    cohort: Cohort,
    tables: Tables,
    images: Mapping[str, bytes],
    settings: Mapping[str, Any],
) -> list[str]:
    parts = [
        *_opening(cohort, tables, settings),
        *_scores(cohort, tables),
        *_hard_cases(cohort, tables, settings),
        *_training(tables, images, settings),
        *_calibration(cohort, tables, images, settings),
        *_poses(cohort, tables, images, settings),
        *_appendix(cohort, tables),
    ]
    return [markup.text("The paper's claims", "h2"), *parts]


def _opening(
    cohort: Cohort, tables: Tables, settings: Mapping[str, Any]
) -> Iterator[str]:
    stays = cohort.describe()["stays"]
    shown = {name: description.count(patients_in(cohort.stays, name)) for name in stays}
    if stays["test"] < 200 or settings["seeds"] < 3:
        yield markup.warning(
            f"With {shown['test']} test stays and {settings['seeds']} seed(s), this "
            "study shows that the pipeline runs. Do not rely on its verdicts."
        )
    if diverged := tables["runs"]["diverged"].sum():
        yield markup.warning(
            f"{diverged} run(s) diverged. Each counts with its best earlier epoch or, "
            "if it had none, as predicting the label frequencies."
        )
    yield markup.text(
        f"{shown['train']} training, {shown['validation']} validation and "
        f"{shown['test']} test stays, with {len(cohort.channel_names)} channels and "
        f"{len(cohort.label_names)} label(s). A figure is the mean over "
        f"{settings['seeds']} seed(s). In brackets is its 95% percentile interval from "
        f"{settings['resamples']:,} bootstrap samples, which resample the seeds too. "
        "The intervals are not corrected for multiple comparisons."
    )
    yield markup.text(
        "The claims are those of Bahadori, Spectral Capsule Networks (2018). One held "
        "if the paired interval of its measure lies above 0, and did not hold if it "
        "lies below. The claim on poses held if every seed's share of significant "
        "correlations is above 5% and above every shuffled share."
    )
    yield markup.table(tables["verdicts"].rename(columns=str.capitalize))
    yield markup.text(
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

    yield markup.text("Test scores", "h3")
    yield markup.table(headline(tables["scores"], "model", ".3f"))
    models = tables["scores"]["model"].unique()
    named = {model: f"{model} routing" for model in models} | _MODELS
    items = (markup.text(f"{model}: {named[model]}", "li") for model in models)
    yield f"<ul>{''.join(items)}</ul>"
    against = tables["differences"].query("first == 'spectral'")
    if not against.empty:
        yield markup.text("Spectral capsules less each other model", "h4")
        yield markup.text(
            "Above 0, spectral capsules are ahead. The intervals are paired."
        )
        against = against.rename(columns={"second": "model"})
        yield markup.table(headline(against, "model", "+.3f"))


def _hard_cases(
    cohort: Cohort, tables: Tables, settings: Mapping[str, Any]
) -> Iterator[str]:
    if "hard_cases" not in tables:
        return
    yield markup.text("Hard cases", "h3")
    yield markup.text(
        "These claims are not the paper's. One held if spectral capsules lead "
        "every baseline in macro AUROC. The figures are AUROCs, over "
        f"{min(settings['seeds'], settings['hard_seeds'])} seed(s)."
    )
    leading = [*headline_targets(cohort), scores.MACRO]
    auroc = tables["hard_cases"].query("metric == 'auroc'")
    for case, rows in auroc[auroc["target"].isin(leading)].groupby("case", sort=False):
        title, design = _HARD_CASES[str(case)]
        yield markup.text(title, "h4")
        yield markup.text(design)
        yield markup.table(_grid(rows, "model", "target", ".3f"))
        rows = rows[rows["model"] != "spectral"]
        lead = rows.assign(
            value=rows["lead"], low=rows["lead_low"], high=rows["lead_high"]
        )
        yield markup.text(
            "Spectral capsules less each baseline, with paired intervals:"
        )
        yield markup.table(_grid(lead, "model", "target", "+.3f"))


def _training(
    tables: Tables, images: Mapping[str, bytes], settings: Mapping[str, Any]
) -> Iterator[str]:
    if "convergence" in images:
        yield markup.text("Convergence", "h3")
        yield markup.text(
            f"All models start at a learning rate of {settings['learning_rate']:g}. "
            "The test curves follow the model chosen so far on validation data, and "
            "their bands are one standard deviation over bootstrap samples of the test "
            "stays. The training loss is the mean over an epoch, with dropout, and its "
            "band is one standard deviation over seeds. Both losses are cross-entropy, "
            "weighted as in training. Time includes tracing in the first epoch, and "
            "leaves out validation. On a busy machine, go by CPU time."
        )
        yield markup.image(
            images["convergence"], "Losses and AUROC by batches and by time"
        )
    if "sweep" in images:
        yield markup.text("Learning rates", "h3")
        yield markup.text(
            f"The lowest validation loss within {settings['sweep_epochs']} epoch(s). "
            "The sweep never sees the test split. A run that diverges at once counts "
            "as predicting the label frequencies."
        )
        yield markup.image(images["sweep"], "Validation loss by learning rate")
        sweep = tables["sweep"]
        shown = sweep[["model", "learning_rate", "seeds", "diverged"]].astype(str)
        yield markup.table(
            _titled(shown.assign(validation_loss=markup.estimates(sweep, ".3f")))
        )


def _calibration(
    cohort: Cohort,
    tables: Tables,
    images: Mapping[str, bytes],
    settings: Mapping[str, Any],
) -> Iterator[str]:
    brier = tables["scores"].query("metric == 'brier'")
    brier = pd.concat(brier[brier["target"] == t] for t in headline_targets(cohort))
    yield markup.text("Calibration", "h3")
    if settings["recalibrated"]:
        yield markup.text(
            "Every model is recalibrated on the validation split. Only the curves of "
            "convergence, its claim and the sweep are from before that step."
        )
    yield markup.text("Predicted over observed cases. The ideal is 1.")
    ratios = tables["calibration"].rename(columns={"target": "label"})
    yield markup.table(_grid(ratios, "label", "model", ".2f"))
    yield markup.text(
        "The Brier score is the mean squared error of a risk. Lower is better."
    )
    yield markup.table(_grid(brier, "model", "target", ".4f"))
    if "reliability" in images:
        yield markup.text(
            "Each point is a bin of equal size. The dotted line is the ideal."
        )
        yield markup.image(images["reliability"], "Observed share by predicted risk")

    yield markup.text("Subgroups", "h3")
    yield markup.text(
        f"A subgroup is left out unless {SMALLEST_GROUP} of its test patients have the "
        f"label and {SMALLEST_GROUP} do not."
    )
    auroc = tables["subgroups"].query("metric == 'auroc'")
    for target, rows in auroc.groupby("target", sort=False):
        group = rows["group"] + rows["stays"].map(" ({:,} stays)".format)
        yield markup.text(f"{target}: AUROC", "h4")
        yield markup.table(_grid(rows.assign(group=group), "group", "model", ".3f"))


def _poses(
    cohort: Cohort,
    tables: Tables,
    images: Mapping[str, bytes],
    settings: Mapping[str, Any],
) -> Iterator[str]:
    yield markup.text("Poses", "h3")
    if "poses" not in images:
        yield markup.text("There are no continuous variables, or too few test stays.")
        return
    variables, dim = len(cohort.continuous), settings["capsule_dim"]
    yield markup.text(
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
    yield markup.table(pd.DataFrame(shares).reset_index(names="Poses"))
    yield markup.text(
        "The maps are of the first seed. In the upper one, a variable's columns are "
        "its features in the order above. Grey is undefined."
    )
    yield markup.image(images["poses"], "Correlations of poses with clinical features")


def _appendix(cohort: Cohort, tables: Tables) -> Iterator[str]:
    yield markup.text("Label by label", "h3")
    yield markup.text(
        f"A label is undefined unless {SMALLEST_GROUP} test patients have it and "
        f"{SMALLEST_GROUP} do not. The macro average leaves out only the labels with "
        "no positive or no negative case. AUPRC is average precision."
    )
    patients = patients_in(cohort.stays, "test")
    positives = [description.count(patients[y > 0]) for y in cohort.test.labels.T]
    each = tables["scores"][~tables["scores"]["target"].isin(scores.AVERAGES)]
    for metric in ("auroc", "auprc"):
        rows = each[each["metric"] == metric].rename(columns={"target": "label"})
        grid = _grid(rows, "label", "model", ".3f")
        grid.insert(1, "Positives", positives)
        yield markup.text(_METRICS[metric], "h4")
        yield markup.table(grid)
    yield markup.text("Runs", "h3")
    runs = tables["runs"].round({"seconds": 1, "cpu_seconds": 1})
    yield markup.table(_titled(runs.round(4)), keys=2)


def _titled(table: pd.DataFrame) -> pd.DataFrame:
    def title(name: str) -> str:
        return name.replace("_", " ").capitalize() if name.islower() else name

    return table.rename(columns=title)


def _grid(found: pd.DataFrame, rows: str, columns: str, form: str) -> pd.DataFrame:
    return markup.grid(
        found.assign(cell=markup.estimates(found, form)), [rows], columns
    )
