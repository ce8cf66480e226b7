"""Runs jobs on one virtual device and on two: `FOLDER JOB...`, in a fresh process.

An epoch is one step here, after which Adam's momentum is a tenth of the gradient.
"""

from tests import virtual_devices  # noqa: F401  (before Keras starts)

# isort: split
import sys
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest

from keras_caps.experiments import Cohort
from keras_caps.experiments.runs import training
from keras_caps_cli.main import main
from tests.images import shape_splits, write_idx
from tests.toy_stays import toy_tables

folder, *jobs = sys.argv[1:]
cohort = Cohort.from_table(*toy_tables(101), simulated=True)
splits = shape_splits(33)
assert len(cohort.train.labels) % 2, "the batch must not divide"
splits["test"] = tuple(x[:7] for x in splits["test"])

STAYS = "--steps=6 --filters=4 --features=8 --capsule-dim=3 --batch-size=500 "
STAYS += "--dropout=0 --input-dropout=0"
SHAPES = "--batch-size=33 --primary-dim=4 --capsule-dim=4 --iterations=2"
FLAGS = {
    "phenotyping": STAYS,
    "phenotyping_study": f"{STAYS} --seeds=1 --resamples=9 --sweep-rates "
    "--models spectral spread logistic",
    "image_classification": f"--data={write_idx(Path(folder, 'idx'))} --limit=11 "
    "--batch-size=10 --iterations=2",
    "shapes": SHAPES,
    "shapes_study": f"{SHAPES} --parts table --routings dynamic",
}


def gradients(job, *flags):
    found, save = [], training._save

    def note(path, state, *rest):
        assert [int(v.numpy()) for v in state if v.name == "iteration"] == [1]
        found.extend(10 * v.numpy() for v in state if v.name.endswith("momentum"))
        save(path, state, *rest)

    out = Path(folder, job + str(len(flags)))
    with (
        mock.patch.object(training, "_save", note),
        mock.patch("keras_caps.experiments.load_cohort", return_value=cohort),
        mock.patch("keras_caps.experiments.load_shapes", return_value=splits),
    ):
        main([job, *FLAGS[job].split(), "--epochs=1", f"--out={out}", *flags])
    for path in out.glob("**/model.keras"):
        layers = keras.saving.load_model(path).layers
        assert not any(getattr(layer, "synchronized", False) for layer in layers)
    return found


for job in jobs:
    alone, together = gradients(job), gradients(job, "--all-devices")
    largest = max(np.abs(gradient).max() for gradient in alone)
    assert largest > 1e-3
    for expected, gradient in zip(alone, together, strict=True):
        np.testing.assert_allclose(gradient, expected, rtol=1e-3, atol=1e-5 * largest)

if "image_classification" in jobs:
    with pytest.raises(SystemExit, match="15 images cannot be split over 2 devices"):
        gradients("image_classification", "--all-devices", "--batch-size=15")
