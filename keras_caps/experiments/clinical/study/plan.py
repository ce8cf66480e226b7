"""The study: every model over several seeds, a learning-rate sweep, and a report."""

import functools
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from keras_caps.experiments.clinical import comparison, patient_rows
from keras_caps.experiments.clinical.data.cohort import Cohort
from keras_caps.experiments.clinical.encoded_cohort import EncodedCohort
from keras_caps.experiments.clinical.held_out import (
    report_test_split,
    write_test_predictions,
)
from keras_caps.experiments.clinical.phenotyping_settings import (
    complete,
    preset_without_skip,
    set_up,
)
from keras_caps.experiments.clinical.report.assessment import check_threshold
from keras_caps.experiments.clinical.report.page import OUTPUTS, REPORT
from keras_caps.experiments.clinical.study import figures, report
from keras_caps.experiments.clinical.study import hard_cases as hard
from keras_caps.experiments.clinical.study.analysis import (
    TABLES,
    Analysis,
    check_labels,
)
from keras_caps.experiments.clinical.study.runs import Run, run_once
from keras_caps.experiments.clinical.study.verdicts import verdicts
from keras_caps.experiments.runs.csv_files import write_csv
from keras_caps.experiments.runs.errors import InputError
from keras_caps.experiments.runs.run_folder import RunFolder
from keras_caps.experiments.runs.study import Study
from keras_caps.settings import (
    BASELINES,
    DEFAULT_STUDY_MODELS,
    HARD_CASES,
    NETWORK,
    PHENOTYPING,
    STUDY_MODELS,
)

_DESIGN = "study.json"
_SWEPT = ("spectral", "em")


def study_phenotyping(
    cohort: Cohort,
    out: str | os.PathLike[str],
    *,
    models: Sequence[str] = DEFAULT_STUDY_MODELS,
    seeds: int = 5,
    sweep_rates: Sequence[float] = (0.001, 0.01, 0.1),
    sweep_epochs: int = 2,
    sweep_seeds: int = 3,
    hard_cases: Sequence[str] = (),
    hard_seeds: int = 3,
    resamples: int = 1000,
    threshold: float | None = None,
    overwrite: bool = False,
    verbose: bool = True,
    **settings: Any,
) -> Path:
    """Tests the claims of the spectral capsule paper, and reports on the cohort.

    Args:
        cohort: The data.
        out: The study's folder. An unfinished study there resumes, and repeats
            none of its finished runs, even with other models, seeds or rates.
        models: The models to compare. Besides the defaults there are the other
            routings. `"no-skip"` and `"spread"` are spectral capsules
            without the skip connection and with the spread loss.
        seeds: How many times to train each, with seeds counted up from `seed`.
        sweep_rates: The learning rates to try spectral and EM capsules at.
        sweep_epochs: The length of each run of that sweep.
        sweep_seeds: Its number of seeds, at most `seeds`.
        hard_cases: Further tests of spectral capsules against the baselines among
            `models`. `"combinations"` trains on stays with at most one label, and
            scores those with several. `"tenth"` has a tenth of the stays.
        hard_seeds: Their number of seeds, at most `seeds`.
        resamples: The number of bootstrap samples.
        threshold: The risk from which the report counts a stay as flagged.
        overwrite: Replace the study that is in `out`.
        verbose: Show progress on standard error.
        **settings: As for `train_phenotyping`, for all models alike, except for
            `model`, `loss` and `skip`.

    Returns:
        The path of `report.html`. Beside it are the tables as CSV, the figures as
        PNG, and a folder for each run.
    """
    counts = {
        "seeds": seeds,
        "sweep_epochs": sweep_epochs,
        "sweep_seeds": sweep_seeds,
        "hard_seeds": hard_seeds,
        "resamples": resamples,
    }
    _check(models, counts, settings)
    check_labels(cohort)
    check_threshold(threshold, has_risks=True)
    models = [arm for arm in STUDY_MODELS if arm in models]
    if len(cohort.label_names) < 2 and "spread" in models:
        models.remove("spread")  # It compares labels with one another.
    rates = sorted(set(sweep_rates))
    variants = [STUDY_MODELS[arm] for arm in models]
    cohort, base, recorded, _ = set_up(
        cohort, settings, out, overwrite, NETWORK, variants
    )
    hard_range = range(base["seed"], base["seed"] + min(seeds, hard_seeds))
    hard.check(cohort, hard_cases, hard_range)
    cases = [case for case in HARD_CASES if case in hard_cases]
    if cases and not {*models} & {*BASELINES}:
        raise InputError(f"`hard_cases` needs one of {BASELINES} among `models`.")
    usual = study_phenotyping.__kwdefaults__ or {}
    for name in "sweep_epochs", "sweep_seeds":
        if not rates and counts[name] != usual[name]:
            warnings.warn(f"There is no use for {name} without a sweep.", stacklevel=2)
    if not cases and hard_seeds != usual["hard_seeds"]:
        warnings.warn(
            "There is no use for hard_seeds without hard_cases.", stacklevel=2
        )

    own = {
        arm: base | variant | preset_without_skip(settings | variant)
        for arm, variant in zip(models, variants, strict=True)
    }
    # Each run's model, its learning rate if it is in the sweep, and its settings.
    plan: list[tuple[str, float | None, dict[str, Any]]] = []
    for repeat in range(seeds):
        seeded = base | {"seed": base["seed"] + repeat}
        # Logistic regression has one solution, whatever the seed.
        arms = [arm for arm in models if arm != "logistic" or repeat == 0]
        plan += [(arm, None, own[arm] | {"seed": seeded["seed"]}) for arm in arms]
        for tried in rates if repeat < sweep_seeds else ():
            brief = complete(seeded | {"learning_rate": tried, "epochs": sweep_epochs})
            plan += [
                (arm, tried, brief | STUDY_MODELS[arm])
                for arm in _SWEPT
                if arm in models
            ]
    plan.sort(key=lambda run: run[1] is not None)

    # The design changes no single run, so it may differ when a study resumes.
    design = {"models": models, "sweep_rates": rates, "hard_cases": cases} | counts
    tables = (*TABLES, "verdicts", *["hard_cases"] * bool(cases))
    outputs = (*OUTPUTS, _DESIGN, *(f"{name}.csv" for name in tables))
    with RunFolder(
        out,
        recorded,
        outputs=outputs,
        overwrite=overwrite,
        defaults=PHENOTYPING.defaults(),
    ) as folder:
        patient_rows.write_unless_empty(
            folder, patient_rows.LEFT_OUT_VARIABLES, cohort.dropped_variables
        )
        study = Study(folder, verbose=verbose)
        data = EncodedCohort(cohort, base["steps"], threshold)
        runs: dict[str, list[Run]] = {}
        sweep: dict[tuple[str, float], list[Run]] = {}
        for number, (arm, rate, chosen) in enumerate(plan, start=1):
            name = arm if rate is None else f"sweep-{arm}-{rate!r}"
            name += f"-seed{chosen['seed']}"
            job = functools.partial(
                run_once,
                data,
                settings=folder.settings | chosen,
                split="test" if rate is None else "validation",
                with_poses=rate is None and arm == "spectral",
                verbose=verbose,
            )
            run = study.run(name, job, f"Run {number} of {len(plan)}: {name}")
            if rate is None:
                runs.setdefault(arm, []).append(run)
            else:
                sweep.setdefault((arm, rate), []).append(run)
        # This frees the encoded stays, whose memory the hard cases need.
        data = EncodedCohort(cohort, data.steps, threshold) if cases else data
        tried_hard = {
            case: _run_hard_case(cohort, case, models, base, hard_range, study, verbose)
            for case in cases
        }
        if verbose:
            print("\nResampling, and writing the report.", file=sys.stderr)
        analysis = Analysis(cohort, runs, sweep, base, resamples)
        hard_scores = hard.table(cohort, tried_hard, resamples)
        fitted = comparison.Baselines.of(data)
        like = data.network(base | {"model": "logistic"})
        comparison.save_models(folder, fitted.models(like))
        predictions = comparison.titled(
            {"spectral": runs["spectral"][0].final}
            | fitted.predictions(data.inputs("test")[1])
        )
        write_test_predictions(folder, cohort, predictions)
        report_test_split(
            folder,
            data,
            predictions,
            resamples=resamples,
            note="It is the study's first seed. All seeds and models are compared at "
            "the end, under the paper's claims.",
            further=_write(analysis, hard_scores, folder, design),
        )
    return folder.path / REPORT


def _run_hard_case(
    cohort: Cohort,
    case: str,
    models: Sequence[str],
    base: dict[str, Any],
    seeds: range,
    study: Study,
    verbose: bool,
) -> dict[str, list[Run]]:
    runs: dict[str, list[Run]] = {
        m: [] for m in models if m in ("spectral", *BASELINES)
    }
    epochs = base["epochs"] * hard.EPOCH_FACTORS[case]
    for seed in seeds:
        is_new_data = case == hard.TENTH or seed == seeds[0]
        if is_new_data:
            data = EncodedCohort(hard.reduced(cohort, case, seed), base["steps"])
        for arm in (arm for arm in runs if is_new_data or arm != "logistic"):
            name = f"{case}-{arm}-seed{seed}"
            chosen = STUDY_MODELS[arm] | {"seed": seed, "epochs": epochs}
            job = functools.partial(
                run_once,
                data,
                settings=study.folder.settings | chosen,
                split="test",
                verbose=verbose,
            )
            runs[arm].append(study.run(name, job, f"Hard case: {name}"))
    return runs


def _check(
    models: Sequence[str], counts: dict[str, int], settings: dict[str, Any]
) -> None:
    if (
        isinstance(models, str)
        or "spectral" not in models
        or set(models) - set(STUDY_MODELS)
    ):
        raise InputError(
            f"`models` must include 'spectral', and be among {list(STUDY_MODELS)}. "
            f"Received: models={models!r}"
        )
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise InputError(f"`{name}` must be at least 1. Received: {name}={count!r}")
    if fixed := settings.keys() & {"model", "loss", "skip"}:
        raise InputError(f"The study sets {sorted(fixed)} itself. Use `models`.")


def _write(
    analysis: Analysis,
    hard_scores: pd.DataFrame,
    folder: RunFolder,
    design: dict[str, Any],
) -> list[str]:
    """Writes the study's tables and figures, and gives its section of the report."""
    folder.write_json(_DESIGN, design)
    tables = {name: getattr(analysis, name)() for name in TABLES}
    tables["verdicts"] = verdicts(analysis, tables["pose_shares"], hard_scores)
    if not hard_scores.empty:
        tables["hard_cases"] = hard_scores
    tables = analysis.without_small_groups(tables)
    for name, table in tables.items():
        with folder.writing(f"{name}.csv") as path:
            write_csv(table, path)
    images = figures.draw_all(tables, analysis.cohort)
    for name, image in images.items():
        with folder.writing(f"{name}.png") as path:
            path.write_bytes(image)
    return report.claims(analysis.cohort, tables, images, folder.settings | design)
