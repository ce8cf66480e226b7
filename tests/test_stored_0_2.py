"""Runs, studies and searches of version 0.2, which every later version must open.

Each job has a folder that was interrupted, the same folder as that release finished
it (less its pictures and pages), and the outputs of the finished model. To write those
that are missing, run this file with that release and Keras 3.13 on the path.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pandas as pd
import pytest

import keras_caps
from keras_caps import experiments
from keras_caps.experiments import Cohort, InputError, predict_labels
from keras_caps.experiments.objects.study import ObjectsStudy
from keras_caps.experiments.shapes.study import ShapesStudy
from keras_caps.tuning import ImageHyperModel, PhenotypingHyperModel
from keras_caps.tuning.search import search
from tests.images import bar_splits, shape_splits

STORED = Path(__file__).parent / "stored" / "0.2" / "runs"
NETWORK = {"steps": 6, "filters": 2, "features": 4, "epochs": 2}
CLINICAL = NETWORK | {"primary_capsules": 2, "primary_dim": 3, "capsule_dim": 3}
IMAGES = {"epochs": 2, "batch_size": 16, "capsule_dim": 4}
START = pd.Timestamp("2150-03-14 08:20")
STAYS = 120


def in_hours():
    """Events and labels. Stays last 4 to 11 hours, and a patient has two of them."""
    generator = np.random.default_rng(0)
    fever = generator.random(STAYS) < 0.4
    wards = generator.choice(["east", "north", "west"], STAYS)
    rows = []
    for stay in range(STAYS):
        rows += [(stay, None, "age", 30 + stay % 60), (stay, None, "ward", wards[stay])]
        rows += [(stay, 0.5, "lactate", stay / 10)] * (stay % 20 == 0)
        for hour in range(generator.integers(4, 12)):
            value = round(37 + 2 * fever[stay] + generator.normal(), 2)
            rows.append((stay, hour + 0.25, "temp", value))
    labels = {"id": range(STAYS), "patient": np.arange(STAYS) // 2, "fever": fever}
    events = pd.DataFrame(rows, columns=["id", "time", "variable", "value"])
    return events, pd.DataFrame(labels)


def in_timestamps():
    """The same with a prediction time, and labels of every kind."""
    events, labels = in_hours()
    events["time"] = START + pd.to_timedelta(events["time"], "h")
    return events, labels.assign(
        prediction_time=START + pd.Timedelta(hours=9),
        next=np.resize(["home", "rehab", "nursing"], STAYS),
        days=1.5 + labels["id"] % 17 + 3 * labels["fever"],
        site=np.resize(["a", "b"], STAYS),
    )


def as_csv(folder):
    paths = folder / "events.csv", folder / "labels.csv"
    for table, path in zip(in_hours(), paths, strict=True):
        table.to_csv(path, index=False)
    return paths


def as_meds(folder):
    events, labels = in_timestamps()
    numbers = pd.to_numeric(events["value"], errors="coerce")
    tables = {
        "data/train/0.parquet": {
            "subject_id": events["id"],
            "time": events["time"].astype("datetime64[us]"),
            "code": events["variable"].replace("age", "score"),
            "numeric_value": numbers.astype("float32"),
            "text_value": events["value"].where(numbers.isna(), None),
        },
        "labels/fever.parquet": {
            "subject_id": labels["id"],
            "prediction_time": labels["prediction_time"].astype("datetime64[us]"),
            "boolean_value": labels["fever"],
        },
    }
    for name, columns in tables.items():
        (folder / "meds" / name).parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(columns).to_parquet(folder / "meds" / name)
    return folder / "meds"


def simulated():
    return experiments.load_cohort(stays=60, steps=6)


def dataset(out, _):
    experiments.train_phenotyping(simulated(), out, **CLINICAL)


def prediction_time(out, _):
    cohort = Cohort.from_table(
        *in_timestamps(), subgroups=["site"], primary_label="fever"
    )
    experiments.train_phenotyping(cohort, out, report=True, model="em", **CLINICAL)


def window_and_folds(out, scratch):
    cohort = Cohort.from_table(*as_csv(scratch), window=8)
    experiments.train_phenotyping(cohort, out, folds=2, **CLINICAL)


def meds(out, scratch):
    cohort = Cohort.from_meds(as_meds(scratch), history=8)
    experiments.train_phenotyping(cohort, out, report=True, model="dynamic", **CLINICAL)


def clinical_study(out, _):
    design = {"models": ["spectral", "logistic"], "seeds": 2, "sweep_rates": []}
    experiments.study_phenotyping(
        Cohort.from_table(*in_hours(), primary_label="fever"),
        out,
        resamples=5,
        preset="physionet2012",
        **design,
        **CLINICAL,
    )


def clinical_search(out, _):
    cohort = Cohort.from_table(*in_hours(), window=8, primary_label="fever")
    hypermodel = PhenotypingHyperModel(cohort, preset="physionet2012", **NETWORK)
    search(hypermodel, out, data="stays", tuner="random", max_trials=2)


def images(out, _):
    experiments.train_image_classifier(bar_splits(), out, capsule_types=1, **IMAGES)


def image_search(out, _):
    hypermodel = ImageHyperModel(bar_splits(), capsule_types=1, **IMAGES)
    search(hypermodel, out, data="bars", tuner="random", max_trials=2)


def shapes_study(out, _):
    study = ShapesStudy(shape_splits(32), out, IMAGES | {"primary_dim": 4})
    study.table([2], ["dynamic", "agglomerative"])


def objects_study(out, _):
    study = ObjectsStudy(
        bar_splits(), out, {"epochs": 2, "batch_size": 16, "scenes": 4}
    )
    study.table({"max": {}, "spectral": {}}, [0])


def of_tables(tables):
    def outputs(folder, scratch):
        events, labels = tables(scratch)
        return predict_labels(folder, events, labels=labels).to_numpy()

    return outputs


def of_images(splits, output=None):
    def outputs(folder, _):
        model = keras.saving.load_model(folder / "model.keras")
        found = model.predict_on_batch(splits()["test"][0][:2].astype("float32"))
        return found[output] if output else found

    return outputs


def of_dataset(folder, _):
    return predict_labels(folder, simulated().test.series).to_numpy()


of_hours = of_tables(lambda _: (in_hours()[0], None))
# For each job: the subfolder of its last model, and how to get that model's outputs.
JOBS = {
    dataset: ("", of_dataset),
    prediction_time: ("", of_tables(lambda _: in_timestamps())),
    window_and_folds: ("", of_tables(as_csv)),
    meds: ("", of_tables(lambda scratch: (as_meds(scratch), None))),
    clinical_study: ("spectral-seed1", of_hours),
    clinical_search: ("", of_hours),
    images: ("", of_images(bar_splits)),
    image_search: ("", of_images(bar_splits)),
    shapes_study: ("agglomerative-2-seed0", of_images(shape_splits, "reconstruction")),
    objects_study: ("spectral-seed0", of_images(bar_splits)),
}
each_job = pytest.mark.parametrize("job", JOBS, ids=lambda job: job.__name__)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def outputs_of(job, folder, scratch):
    subfolder, outputs = JOBS[job]
    return outputs(folder / subfolder, scratch)


def copy_of(job, state, scratch):
    return shutil.copytree(STORED / job.__name__ / state, scratch / "run")


@each_job
def test_a_finished_model_gives_the_outputs_that_it_gave(job, tmp_path):
    found = outputs_of(job, STORED / job.__name__ / "finished", tmp_path)
    expected = np.load(STORED / job.__name__ / "outputs.npy")
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("job", [window_and_folds, clinical_study, clinical_search])
def test_a_finished_folder_is_not_replaced(job, tmp_path):
    with pytest.raises(InputError, match="holds a finished run"):
        job(copy_of(job, "finished", tmp_path), tmp_path)


@each_job
@pytest.mark.sampled("prediction_time", "images")
@pytest.mark.usefixtures("without_workers", "few_trees")
@pytest.mark.integration
def test_an_interrupted_job_ends_as_it_did_in_the_release(job, tmp_path):
    out = copy_of(job, "interrupted", tmp_path)
    job(out, tmp_path)
    expected = np.load(STORED / job.__name__ / "outputs.npy")
    found = outputs_of(job, out, tmp_path)
    np.testing.assert_allclose(found, expected, rtol=2e-3, atol=2e-3)


@pytest.mark.integration
def test_a_users_head_resumes_with_the_layers_of_the_release(tmp_path):
    def head(features, routing, *, primary, sizes, **_):
        capsules = keras_caps.PrimaryCapsule(*primary)(features)
        ((name, count),) = sizes.items()
        capsules = routing(count, name=name)(capsules)
        return keras_caps.CapsuleActivation(logits=True)(capsules)

    out = copy_of(dataset, "interrupted", tmp_path)
    experiments.train_phenotyping(simulated(), out, head=head)
    expected = np.load(STORED / "dataset" / "outputs.npy")
    np.testing.assert_allclose(of_dataset(out, tmp_path), expected, atol=2e-3)


def _stop_after_one_trial(job, *_):
    from keras_caps.tuning.worker import _Tuner

    tuner = _Tuner(job)
    tuner.pre_create_trial = mock.Mock(side_effect=[None, EOFError])
    tuner.save()
    tuner.search(verbose=0)


def _store(job, scratch):
    from keras_caps.experiments.runs import training
    from keras_caps.tuning import worker

    # The logs are written just after an epoch's checkpoint. A job of several runs is
    # stopped in its second.
    several = window_and_folds, clinical_study, shapes_study, objects_study
    epochs = [mock.DEFAULT] * 2 * (job in several)
    log = mock.Mock(wraps=training._log, side_effect=[*epochs, EOFError])
    run_search = "keras_caps.tuning.search.run_search"
    folder = STORED / job.__name__
    with (
        mock.patch.object(training, "_log", log),
        mock.patch(run_search, _stop_after_one_trial),
        contextlib.suppress(EOFError),
    ):
        job(folder / "interrupted", scratch)
    with mock.patch(run_search, lambda search, *_: worker._work(search)):
        job(shutil.copytree(folder / "interrupted", folder / "finished"), scratch)
    for suffix in "png", "html", "log":
        for path in folder.rglob(f"*.{suffix}"):
            path.unlink()
    np.save(folder / "outputs.npy", outputs_of(job, folder / "finished", scratch))


if __name__ == "__main__":
    for missing in (job for job in JOBS if not (STORED / job.__name__).exists()):
        with tempfile.TemporaryDirectory() as temporary:
            _store(missing, Path(temporary))
