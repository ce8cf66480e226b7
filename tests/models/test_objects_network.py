"""The several-objects network, and its own layers against NumPy."""

import keras
import numpy as np
import pytest
from scipy.special import expit, logit, softmax

import keras_caps as kc
from keras_caps.models import BlankPreservingNorm, ObjectFinder, several_objects_network
from keras_caps.models.position_pooling import POOLINGS, PositionPooling
from keras_caps.settings import OBJECT_HEADS
from tests.backends import arrays, assert_all_close
from tests.oracles import unit


@pytest.mark.parametrize("classes", [3, 10, 47])
@pytest.mark.sampled("10")
def test_all_heads_have_the_same_weights_within_a_hundredth(classes):
    counts = [
        several_objects_network((28, 28, 1), classes, head=head).count_params()
        for head in OBJECT_HEADS
    ]
    assert max(counts) < 1.01 * min(counts)


@pytest.mark.parametrize("head", sorted({*OBJECT_HEADS} - {"window"}))
@pytest.mark.sampled("spectral", "dynamic", "max", "attention", "vote")
def test_blank_space_changes_no_score(head):
    keras.utils.set_random_seed(0)
    model = several_objects_network((8, 8, 1), 3, head=head, most_objects=2)
    random = np.random.default_rng(0)
    for layer in model.layers:
        if isinstance(layer, BlankPreservingNorm):
            layer.beta.assign(random.random(layer.beta.shape))
    image = np.pad(random.random((1, 8, 8, 1)) * 255, [(0, 0), *[(16, 16)] * 2, (0, 0)])
    wider = np.pad(image, [(0, 0), (0, 4), (8, 0), (0, 0)])
    assert_all_close(model(image), model(wider), 1e-3)
    assert np.count_nonzero(arrays(model(image))[0]) == 2


def pooled_by_numpy(pooling, z, presence):
    if pooling == "max":
        return np.max(z + np.log(presence), axis=0)
    if pooling == "average":
        return np.sum(z * presence, axis=0) / 4
    if pooling == "attention":
        weights = np.exp(z[:, 3:]) * presence
        return np.sum(weights * z[:, :3], axis=0) / weights.sum(axis=0)
    parts = np.logaddexp(0, z) if pooling == "evidence" else 3 * softmax(z, 1)[:, :3]
    return np.log(np.sum(parts * presence, axis=0) / 4)


@pytest.mark.parametrize("pooling", POOLINGS)
def test_a_pooling_matches_numpy(pooling):
    features = np.random.default_rng(0).random((1, 2, 3, 5), "float32")
    layer = PositionPooling(pooling, 3, 4, 1.5)
    scores, support = arrays(layer(features))
    flat = features.reshape(6, 5)
    squared = np.sum(flat**2, axis=1, keepdims=True)
    z = flat @ layer.get_weights()[0]
    expected = expit(1.5 * (pooled_by_numpy(pooling, z, squared / (1 + squared)) - 1))
    assert_all_close(scores[0], expected)
    assert support.shape == (1, 3, 6) and (support >= 0).all()


def spectral_head(**options):
    routing = kc.SpectralCapsule(
        4, 3, eta=4.0, transform="linear", as_published=True, **options
    )
    return kc.ClassCapsule(routing, coordinate_addition=False)


def found_by_numpy(finder, pose, activation):
    """One image, with a full decomposition and a loop over every window."""
    kernel = arrays(finder.head.routing.transform_layer.kernel.value)[0]
    votes = np.einsum("hwti,tipd->phwtd", pose * activation[..., None], kernel)

    def route(votes):
        left, s, _ = np.linalg.svd(votes.reshape(4, -1, 3), full_matrices=False)
        shares = (left[..., 0] ** 2).reshape(votes.shape[:-1]).sum(axis=-1)
        return expit(4 * (s[:, 0] ** 2 / np.sum(s**2, axis=1) - 0.25)), shares

    first, shares = route(votes)
    support, energy = shares * first[:, None, None], np.sum(activation**2, axis=-1)
    boxes = [np.s_[r : r + 3, c : c + 2] for r, c in np.ndindex(energy.shape)]
    scores = np.zeros(4)
    for _ in range(finder.most_objects):
        totals = [support[:, *box].sum(axis=(1, 2)).max() for box in boxes]
        box = boxes[np.argmax(totals)]
        logits = logit(route(votes[:, *box])[0])
        own = np.where(scores > 0, -np.inf, logits)
        left = np.log([max(totals), energy[box].sum()])
        clues = own.max(), logits.max() - own.max(), *left, 1
        scores[own.argmax()] = expit(finder.get_weights()[0] @ clues)
        support[:, *box] = energy[box] = 0
    return scores


def capsules():
    random = np.random.default_rng(0)
    pose = np.float32(unit(random.normal(size=(3, 7, 5, 2, 4))))
    return pose, random.random((3, 7, 5, 2), "float32")


def test_the_finder_matches_numpy():
    keras.utils.set_random_seed(0)
    finder = ObjectFinder(spectral_head(return_couplings=True), (3, 2), most_objects=3)
    finder(capsules())
    finder.calibration.assign([0.5, -2, 1.5, -0.5, 1])
    expected = [found_by_numpy(finder, *one) for one in zip(*capsules(), strict=True)]
    assert_all_close(finder(capsules()), np.array(expected), 1e-3)


def test_training_is_one_pass_of_the_head():
    finder = ObjectFinder(spectral_head(return_couplings=True), (3, 2))
    trained = finder(capsules(), training=True)
    _, activation, _ = finder.head(capsules())
    assert_all_close(trained, activation)


def test_overlapping_training_calls_leave_the_couplings_as_they_were(monkeypatch):
    """Under `MirroredStrategy`, one device's call waits in the middle for the next."""
    finder = ObjectFinder(spectral_head(return_couplings=True), (3, 2))
    routing, waiting = finder.head.routing, [capsules()]
    make_parents = routing.make_parents

    def interrupted(children, training):
        results = make_parents(children, training)
        if waiting:
            finder(waiting.pop(), training=True)
        return results

    monkeypatch.setattr(routing, "make_parents", interrupted)
    assert tuple(finder(capsules(), training=True).shape) == (3, 4)
    assert routing.return_couplings is True and not waiting


def test_what_the_finder_cannot_use_is_refused():
    with pytest.raises(ValueError, match="return_couplings=True"):
        ObjectFinder(spectral_head(), (3, 2))
    head = spectral_head(return_couplings=True)
    with pytest.raises(ValueError, match=r"\(rows, columns\)"):
        ObjectFinder(head, 7)
    with pytest.raises(ValueError, match="and their activations"):
        ObjectFinder(head, (3, 2))(capsules()[0])


@pytest.mark.parametrize("head", ["spectral", "vote", "window"])
@pytest.mark.sampled("spectral", "window")
def test_a_saved_model_takes_any_size(head, tmp_path):
    model = several_objects_network((8, 8, 1), 3, head=head)
    model.layers[-1].calibration.assign([1, -1, 0.5, 0.2, 2])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for size in (3, 5), (17, 9):
        images = np.random.default_rng(0).random((3, *size, 1), "float32") * 255
        images[0] = 0
        scores = loaded.predict(images, verbose=0)
        assert_all_close(scores, model(images), 1e-3)
        # The first image is blank, which only the window has to learn about.
        assert head == "window" or scores[0].max() < min(1e-3, scores[1].max())
