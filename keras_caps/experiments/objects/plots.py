"""The picture of which positions each found class rests on."""

from collections.abc import Sequence

import keras
import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from keras_caps.experiments.objects.scores import Examiner


def plot_objects(
    model: keras.Model,
    images: Sequence[np.ndarray] | np.ndarray,
    *,
    names: Sequence[str] | None = None,
) -> Figure:
    """Draws the classes that a model finds, a row an image and a panel a class.

    A panel shows each position's share in the class when the whole image is routed, and
    the window that this leads to.

    Args:
        model: One that ends in an `ObjectFinder`, as from `train_several_objects`.
        images: Each `[rows, columns, channels]`, with pixels from 0 to 255.
        names: Those of the classes, in place of their numbers.

    Example:

    >>> from keras_caps.experiments import plot_objects
    >>> model = keras_caps.models.several_objects_network((28, 28, 1), 10)
    >>> plot_objects(model, np.random.rand(2, 56, 28, 1) * 255).savefig("objects.png")
    """
    examiner = Examiner(model)
    classes = model.output_shape[-1]
    if names is not None and len(names) != classes:
        raise ValueError(f"Expected {classes} names. Received: {len(names)} names")
    if not len(images) or any(np.ndim(image) != 3 for image in images):
        raise ValueError(
            "Expected one or more images, each [rows, columns, channels]. "
            f"Received: shapes {[np.shape(image) for image in images[:3]]}"
        )
    found = [examiner.findings(np.asarray(image)[None]) for image in images]
    shown = [np.flatnonzero(f.scores[0, f.classes[0]] >= 0.5) for f in found]
    columns = 1 + max(map(len, shown))
    heights = [np.clip(len(image) / np.shape(image)[1], 0.4, 1) for image in images]
    size = 1.9 * columns, sum(1.9 * height + 0.35 for height in heights)
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(len(images), columns, squeeze=False, height_ratios=heights)
    for panels, image, own, windows in zip(grid, images, found, shown, strict=True):
        grey = np.mean(image, axis=-1)
        rows, width = grey.shape
        step = np.ceil(np.divide(grey.shape, own.shares.shape[1:3]))
        for axes in panels:
            axes.set_axis_off()
        panels[0].imshow(grey, cmap="gray", vmin=0, vmax=255)
        panels[0].set_title("image", fontsize=10)
        for axes, window in zip(panels[1:], windows, strict=False):
            label = own.classes[0, window]
            shares = own.shares[0, ..., label]
            heat = colormaps["inferno"](shares / (shares.max() or 1))[..., :3]
            bottom, right = step * shares.shape - 0.5
            axes.imshow(heat, extent=(-0.5, right, bottom, -0.5))
            axes.imshow(grey, cmap="gray", vmin=0, vmax=255, alpha=0.3)
            corner = (own.corners[0, window] * step - 0.5)[::-1]
            sides = (step * examiner.finder.window)[::-1]
            axes.add_patch(Rectangle(tuple(corner), *sides, fill=False, color="cyan"))
            axes.set(xlim=(-0.5, width - 0.5), ylim=(rows - 0.5, -0.5))
            name = f"class {label}" if names is None else names[label]
            title = f"{name}: {own.scores[0, label]:.2f}"
            axes.set_title(title, fontsize=10, parse_math=False)
    return figure
