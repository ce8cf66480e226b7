"""Pictures of what routing does, for any model."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from matplotlib.figure import Figure

from keras_caps.layers import Routing


def routing_couplings(model: keras.Layer, inputs: Any) -> dict[str, np.ndarray]:
    """Runs `model` on a batch, and gives the couplings of each routing that has any.

    Returns:
        By layer name, masked arrays `[batch, *grid, parents, children]`. Children with
        activation 0, which is what padding becomes, are masked.
    """
    layers = model._flatten_layers()
    routings = [layer for layer in layers if isinstance(layer, Routing)]
    found: dict[str, np.ndarray] = {}

    def observing(layer: Routing) -> Callable:
        def observe(couplings: Any, activation: Any) -> None:
            name = layer.name + "'" * sum(n.rstrip("'") == layer.name for n in found)
            values = keras.ops.convert_to_numpy(couplings)
            absent = keras.ops.convert_to_numpy(activation)[..., None, :] == 0
            found[name] = np.ma.array(values, mask=absent.repeat(values.shape[-2], -2))

        return observe

    try:
        for layer in routings:
            layer._observer = observing(layer)
        model(inputs, training=False)
    finally:
        for layer in routings:
            layer._observer = None
    if not found:
        raise ValueError(
            "Expected a model with a routing layer that has couplings. "
            f"Received: model={model.name}"
        )
    return found


def plot_couplings(model: keras.Layer, inputs: Any, *, example: int = 0) -> Figure:
    """Draws how strongly each child is coupled to each parent, a panel a layer.

    A child with activation 0, such as padding, has no effect and is left blank. For a
    convolution it draws the average over the windows in which a child is active.

    Args:
        model: Any model or layer that holds a routing with couplings, however deeply.
        inputs: A batch for `model`.
        example: Which of the batch to draw.

    Example:

    >>> from keras_caps.experiments import plot_couplings
    >>> model = keras.Sequential([keras.Input((32, 8)), keras_caps.EMRouting(10, 8)])
    >>> plot_couplings(model, np.random.rand(1, 32, 8)).savefig("couplings.png")
    """
    found = routing_couplings(model, inputs)
    figure = Figure(figsize=(8, 2.6 * len(found)), layout="constrained")
    panels = figure.subplots(len(found), squeeze=False)[:, 0]
    for axes, (name, couplings) in zip(panels, found.items(), strict=True):
        matrix = couplings[example].reshape(-1, *couplings.shape[-2:]).mean(axis=0)
        image = axes.imshow(matrix, aspect="auto", vmin=0, interpolation="nearest")
        axes.set_title(name, parse_math=False)
        axes.set(xlabel="child", ylabel="parent")
        axes.locator_params(integer=True)
        figure.colorbar(image, ax=axes, label="coupling")
    return figure


def plot_pose_variations(
    decoder: Any,
    poses: Any,
    capsule: int,
    *,
    changes: Sequence[float] = (-0.25, -0.15, -0.05, 0.0, 0.05, 0.15, 0.25),
) -> Figure:
    """Draws a decoder's output as each dimension of one capsule's pose is varied.

    Args:
        decoder: A model from poses, `[batch, capsules, dim]` or flattened, to images
            `[batch, rows, columns]` with values from 0 to 1, and no, 1 or 3 channels,
            last or first.
        poses: One example's poses as the decoder takes them, `[capsules, dim]`.
        capsule: The capsule to vary. The others stay as they are.
        changes: What to add to a dimension: a row of the picture each.

    Example:

    >>> from keras_caps.experiments import plot_pose_variations
    >>> decoder = keras.Sequential([keras.Input((40,)), keras.layers.Dense(64)])
    >>> decoder.add(keras.layers.Reshape((8, 8)))
    >>> plot_pose_variations(decoder, np.zeros((10, 4)), 3).savefig("poses.png")
    """
    poses = np.asarray(keras.ops.convert_to_numpy(poses), "float32")
    if poses.ndim != 2 or not 0 <= capsule < len(poses):
        raise ValueError(
            "Expected one example's poses, [capsules, dim], and the number of one of "
            f"them. Received: poses.shape={poses.shape}, capsule={capsule}"
        )
    dim = poses.shape[1]
    varied = np.tile(poses, (len(changes), dim, 1, 1))
    varied[:, :, capsule] += np.multiply.outer(changes, np.eye(dim))
    flat = len(getattr(decoder, "input_shape", (None, None, None))) == 2
    batch = varied.reshape(len(changes) * dim, *((-1,) if flat else poses.shape))
    images = keras.ops.convert_to_numpy(decoder(batch)).astype("float32")
    if images.ndim == 4 and images.shape[1] in (1, 3) and images.shape[3] not in (1, 3):
        images = np.moveaxis(images, 1, -1)
    if images.ndim not in (3, 4) or images.shape[3:] not in ((), (1,), (3,)):
        raise ValueError(
            "Expected the decoder to give images [batch, rows, columns, channels]. "
            f"Received: shape={images.shape}"
        )
    rows, columns = images.shape[1:3]
    sheet = images.reshape(len(changes), dim, rows, columns, -1).swapaxes(1, 2)
    sheet = sheet.reshape(len(changes) * rows, dim * columns, -1).clip(0, 1)

    figure = Figure(
        figsize=(1 + 0.55 * dim, 0.8 + 0.55 * len(changes)), layout="constrained"
    )
    axes = figure.subplots()
    extent = (-0.5, dim - 0.5, len(changes) - 0.5, -0.5)
    axes.imshow(sheet, cmap="gray", vmin=0, vmax=1, extent=extent)
    axes.set_yticks(range(len(changes)), [f"{change:+g}" for change in changes])
    axes.set(
        xticks=range(dim), xlabel=f"dimension of capsule {capsule}", ylabel="change"
    )
    return figure
