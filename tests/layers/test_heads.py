import keras
import numpy as np
import pytest

import keras_caps as kc
from tests.backends import arrays, assert_all_close

POSE = np.arange(12, dtype="float32").reshape(2, 3, 2)
ACTIVATION = np.float32([[0.5, 1.0, 0.25], [1.0, 0.5, 0.25]])
BY_LABEL = [[0, 0.5, 0, 0, 0, 0], [0, 0, 0, 0, 2.5, 2.75]]
BY_STRENGTH = [[0, 0, 2, 3, 0, 0], [6, 7, 0, 0, 0, 0]]


@pytest.mark.parametrize("labels", [[0, 2], [[0], [2]], [[1, 0, 0], [0, 0, 1]]])
def test_selection_is_by_label_in_training_and_by_strength_otherwise(labels):
    labels = np.float32(labels)
    values = [POSE, ACTIVATION, labels]
    inputs = [keras.Input(x.shape[1:]) for x in values]
    model = keras.Model(inputs, kc.SelectCapsule()(inputs[:2], labels=inputs[2]))
    assert_all_close(model(values, training=True), np.float32(BY_LABEL))
    assert_all_close(model.predict(values, verbose=0), np.float32(BY_STRENGTH))


def test_selection_refuses_labels_of_another_shape():
    with pytest.raises(ValueError, match=r"\[2, 3\].*Received"):
        kc.SelectCapsule()((POSE, ACTIVATION), labels=np.ones((2, 5)))


def test_dropout_drops_whole_capsules_at_its_rate_and_anew_each_time():
    layer, poses = kc.CapsuleDropout(0.3, seed=0), np.ones((100, 50, 2), "float32")
    pose, activation = arrays(layer(poses, training=True))
    assert np.all(pose == 1)
    assert set(activation.flat) == {0, 1}
    assert activation.mean() == pytest.approx(0.7, abs=0.02)
    assert np.any(arrays(layer(poses, training=True))[1] != activation)
