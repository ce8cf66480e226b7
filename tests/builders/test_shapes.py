import hashlib

import numpy as np
import tensorflow_datasets as tfds

from tfds_builders.shapes import builder, drawing


def test_the_images_are_the_same_on_every_machine():
    digest = hashlib.sha256(
        np.stack([drawing.draw(0, n) for n in range(100)]).tobytes()
    )
    assert digest.hexdigest()[:16] == "1b45697e62c1c6dd"


def test_each_image_holds_three_whole_shapes_and_overlap_has_no_group():
    areas = {int(sprite.sum()) for sprite in drawing.SPRITES}
    assert areas == {40, 48}
    apart, touched = 0, np.zeros((28, 28), bool)
    for number in range(2000):
        image, groups = drawing.draw(0, number)
        touched |= image > 0
        assert image.max() == 1
        assert np.all(image[groups > 0] == 1)
        if np.all(groups[image > 0] > 0):
            apart += 1
            assert set(np.bincount(groups.ravel())[1:]) <= areas
    assert 0 < apart < 2000
    assert touched.all()


def test_no_image_is_drawn_twice(monkeypatch):
    draw = drawing.draw
    monkeypatch.setattr(drawing, "draw", lambda seed, number: draw(seed, number // 3))
    splits = drawing.draw_splits(0, {"test": 5, "train": 10})
    assert len({x.tobytes() for pairs in splits.values() for x, _ in pairs}) == 15


def test_tfds_loads_it(monkeypatch, tmp_path):
    assert builder.SIZES == {"train": 60_000, "validation": 10_000, "test": 10_000}
    monkeypatch.setattr(builder, "SIZES", {"test": 3, "validation": 2, "train": 4})
    builder.prepare(data_dir=tmp_path)
    test = tfds.as_numpy(
        tfds.load("shapes", split="test", data_dir=tmp_path, batch_size=-1)
    )
    assert test["image"].shape == (3, 28, 28, 1)
    expected = {drawing.draw(0, number)[1].tobytes() for number in range(3)}
    assert {groups.tobytes() for groups in test["groups"]} == expected
