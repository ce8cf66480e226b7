"""The scenes, the training batches, the scores and the runs of several objects."""

import keras
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from keras_caps.experiments import InputError, plot_objects, train_several_objects
from keras_caps.experiments.objects import recognition, scores, study
from keras_caps.experiments.objects.batches import SingleObjects
from keras_caps.experiments.objects.scenes import SCENES, make_scenes
from keras_caps.models import several_objects_network
from keras_caps.models.finder import Findings
from keras_caps_cli.main import main
from tests.images import bar_splits, stroke_splits, write_idx

# Each image is filled with its own number, so that a scene shows what it is made of.
NUMBERS = np.arange(1, 101, dtype=np.uint8)
SQUARES, LABELS = np.tile(NUMBERS[:, None, None, None], (1, 7, 14, 1)), NUMBERS % 5


@pytest.mark.parametrize("name", sorted({*SCENES} - {"overlapping-2", "clutter-2"}))
def test_a_scene_holds_whole_objects_that_no_other_has(name):
    scenes, objects = make_scenes(name, SQUARES, LABELS, 5, None), int(name[-1])
    assert len(scenes.images) >= 80 // objects
    used = []
    for image, present in zip(*scenes, strict=True):
        numbers, pixels = np.unique(image[image > 0], return_counts=True)
        assert list(pixels) == [7 * 14] * objects
        assert set(np.flatnonzero(present)) == set(numbers % 5)
        assert present.sum() == (1 if name == "twins-2" else objects)
        used += list(numbers)
    assert len(set(used)) == len(used)


def test_the_layouts_have_their_sizes_and_never_change():
    sizes = {"column-3": (21, 14), "row-2": (7, 28), "overlapping-2": (9, 18)}
    for name, size in (sizes | {"clutter-2": (21, 42)}).items():
        first, again = (make_scenes(name, SQUARES, LABELS, 5, 9) for _ in range(2))
        assert first.images.shape == (9, *size, 1)
        np.testing.assert_array_equal(first.images, again.images)
    assert ((first.images > 0).sum(axis=(1, 2, 3)) > 2 * 7 * 14).all()
    bright = make_scenes("overlapping-2", SQUARES * 0 + 200, LABELS, 5, 9).images
    assert set(np.unique(bright)) == {0, 200, 255}
    assert not len(make_scenes("row-4", SQUARES, LABELS % 3, 3, None).images)


def test_a_training_image_holds_one_object():
    def epoch(number, smudges):
        options = {"batch_size": 25, "border": 3, "smudges": smudges, "seed": 1}
        data = SingleObjects(SQUARES, LABELS, 5, epoch=number, **options)
        return [np.concatenate(x) for x in zip(*data, strict=True)]

    images, labels = epoch(0, 0)
    numbers = images.max(axis=(1, 2, 3))
    assert images.shape == (100, 13, 20, 1) and sorted(numbers) == list(NUMBERS)
    np.testing.assert_array_equal(images.sum(axis=(1, 2, 3)), 98 * numbers.astype(int))
    np.testing.assert_array_equal(labels.argmax(axis=1), numbers % 5)
    smudged = epoch(0, 2)[0]
    assert (smudged >= images).all() and (smudged > images).any()
    np.testing.assert_array_equal(smudged[:, 6, 6:-6], images[:, 6, 6:-6])
    np.testing.assert_array_equal(smudged, epoch(0, 2)[0])
    assert (images != epoch(1, 0)[0]).any()


def test_a_stray_is_out_of_place_and_has_no_label():
    options = {"batch_size": 100, "border": 1, "smudges": 0, "seed": 1, "epoch": 0}
    images, labels = SingleObjects(SQUARES, LABELS, 5, stray_share=0.3, **options)[0]
    is_whole = (images > 0).sum(axis=(1, 2, 3)) == 7 * 14
    np.testing.assert_array_equal(labels.sum(axis=1), is_whole)
    assert 55 < is_whole.sum() < 85


def test_the_headline_weighs_every_kind_of_several_objects_alike():
    def run(pairs, rows):
        kinds = {"single-1": [0, 0], "column-2": pairs, "row-3": rows}
        return {
            name: np.array([x, np.zeros_like(x), x, x]) for name, x in kinds.items()
        }

    ours, theirs = run([1, 1, 1, 1, 1, 0], [1, 0]), run([1, 1, 0, 0, 0, 0], [1, 0])
    table = study._compared({"ours": [ours], "theirs": [theirs]})
    row = table.set_index(["scene", "measure", "head"]).loc["mean", "both", "theirs"]
    assert (row.right, row.lead) == pytest.approx(((1 / 3 + 1 / 2) / 4, 1 / 8))
    assert row.lead_from < row.lead < row.lead_to


def test_a_scene_is_right_only_if_every_class_is():
    present = np.array([[1, 1, 0]] * 4, bool)
    given = np.array([[0.9, 0.6, 0.1], [0.9, 0.3, 0.1], [0.9, 0.6, 0.7], [0.9, 0, 0]])
    assert list(scores.right_given_count(given, present)) == [True, True, False, False]
    assert list(scores.right_at(0.5, given, present)) == [True, False, False, False]
    assert 0.1 < scores.best_threshold(given, present) <= 0.3


def test_the_calibration_finds_the_clue_that_tells():
    random = np.random.default_rng(0)
    classes = np.tile([2, 0, 1], (200, 1))
    is_there = np.arange(3) <= random.integers(3, size=(200, 1))
    clues = random.normal(size=(200, 3, 4))
    clues[..., 2] = 0.1 * clues[..., 2] + 2 * is_there - 7
    found = Findings(None, None, None, None, classes, clues)
    present = is_there[:, [1, 2, 0]]
    *weights, bias = scores.calibrate([found], present)
    np.testing.assert_array_equal(clues @ weights + bias > 0, is_there)

    # Scenes whose first object is misnamed change no weight.
    misnamed = np.vstack([present, np.tile([True, False, False], (200, 1))])
    np.testing.assert_allclose(scores.calibrate([found] * 2, misnamed)[:4], weights)


def test_the_paired_interval_has_both_sources_of_noise():
    random = np.random.default_rng(0)
    for shape in (3, 1), (1, 40):
        own = random.normal(size=shape)
        expected = stats.ttest_1samp(own.ravel(), 0).confidence_interval()
        found = study.paired_interval(np.broadcast_to(own, (3, 40)))
        np.testing.assert_allclose(found, [own.mean(), *expected])
    noise = random.normal(size=(2000, 3, 1)) + 9 * random.normal(size=(2000, 1, 100))
    held = [low < 0 < high for _, low, high in map(study.paired_interval, noise)]
    assert 0.91 < np.mean(held) < 0.98


@pytest.fixture
def few_scenes(monkeypatch):
    """Each size of scene is traced anew."""
    monkeypatch.setattr(recognition, "_VALIDATION", {"column-2": None})
    monkeypatch.setattr(recognition, "_TEST", {"column-2": None, "column-4": 5})
    monkeypatch.setattr(recognition, "_DRAWN", ("column-2",))


@pytest.mark.parametrize("head", ["spectral", "window"])
@pytest.mark.sampled("window")
def test_the_saved_model_gives_the_reported_scores(head, tmp_path, few_scenes):
    splits = stroke_splits()
    metrics = train_several_objects(
        splits, tmp_path, head=head, epochs=2, batch_size=16
    )
    assert list(metrics["test"]) == ["column-2"]  # there are only three classes
    images, present = make_scenes("column-2", *splits["test"], 3, None)
    found = keras.saving.load_model(tmp_path / "model.keras").predict(images, verbose=0)
    right = ((found >= 0.5) == present).all(axis=1)
    assert right.mean() == metrics["test"]["column-2"]["not_given"] > 0.9
    assert (tmp_path / "objects.png").stat().st_size


def test_the_picture_has_a_panel_for_each_class_found():
    model = several_objects_network((8, 8, 1), 3, most_objects=2)
    model.layers[-1].calibration.assign([0, 0, 0, 0, 3])
    image = np.random.default_rng(0).random((16, 8, 1)) * 255
    figure = plot_objects(model, [image], names=["$a", "b", "c"])
    found = np.flatnonzero(model.predict(image[None], verbose=0))
    titles = {f"{['$a', 'b', 'c'][label]}: 0.95" for label in found}
    assert {axes.get_title() for axes in figure.axes} == {"image", *titles}
    with pytest.raises(ValueError, match="rows, columns, channels"):
        plot_objects(model, image)


@pytest.mark.parametrize(
    "change, options, message",
    [
        (lambda x, y: (x / 255, y), {}, "uint8 images"),
        (lambda x, y: (x, 0 * y), {}, "two classes"),
        (lambda x, y: (x, y), {"head": "mean"}, "`head` must be one of"),
    ],
)
def test_bad_input_is_refused_before_training(change, options, message, tmp_path):
    splits = bar_splits()
    splits["test"] = change(*splits["test"])
    with pytest.raises(InputError, match=message):
        train_several_objects(splits, tmp_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("untraced")
def test_the_study_tunes_without_test_images_and_pairs_the_scenes(
    tmp_path, monkeypatch, capsys
):
    def run(splits, out, settings, *, test, **_):
        runs.append((test, settings))
        out.mkdir(parents=True, exist_ok=True)
        right = np.arange(10) < (8 if settings["head"] == "spectral" else 5)
        np.savez(out / "answers.npz", **{"column-2": np.tile(right, (4, 1))})
        score = (settings["loss"] == "bce") + settings["sharpness"]
        return {"validation": {"column-2": dict.fromkeys(scores.MEASURES, score)}}

    runs, out = [], tmp_path / "out"
    monkeypatch.setattr(study, "run_several_objects", run)
    words = ["several-objects-study", "--data", str(write_idx(tmp_path))]
    words += ["--out", str(out), "--heads", "spectral", "max"]
    main([*words, "--parts", "tuning", "table", "--seed", "5"])
    assert [test for test, _ in runs] == [False] * 8 + [True] * 6
    assert [(s["seed"], s["loss"], s["sharpness"]) for _, s in runs[-3:]] == [
        (seed, "bce", 2.5) for seed in (5, 6, 7)
    ]
    row = pd.read_csv(out / "table.csv").iloc[1]
    assert (row["head"], row.right, row.lead) == ("max", 0.5, 0.3)
    assert row.lead_from < 0.3 < row.lead_to
    assert "80.0%" in capsys.readouterr().out

    main([*words, "--parts", "times", "--heads", "window"])
    assert pd.read_csv(out / "times.csv")["column-2"].item() > 0

    (tmp_path / "table.csv").write_text("mine")
    with pytest.raises(SystemExit, match="not written by this run"):
        main([*words, "--out", str(tmp_path)])
    with pytest.raises(SystemExit, match="--tuning-epochs has no use"):
        main([*words, "--tuning-epochs", "2"])
