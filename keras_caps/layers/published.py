"""The `as_published` argument, and how layers stored by earlier releases get it.

Up to release 0.2, every layer was as its paper has it. Such a layer's config has no
`as_published`, and its weights have no `_SCALED` entry.
"""

import gc
from typing import Any, Self

import keras

from keras_caps.layers.base import CapsuleLayer
from keras_caps.ops import checks

_SCALED = "scaled"


class Publishable(CapsuleLayer):
    """A layer that scales its inputs by default, and can be its paper's instead."""

    def __init__(self, *args: Any, as_published: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.as_published = checks.one_of("as_published", as_published, (True, False))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "as_published": self.as_published}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        layer = super().from_config(config)
        # A subclass's own config has neither key. Its weights then settle the matter.
        if "kernel_initializer" in config and "as_published" not in config:
            layer.as_published = True
        return layer

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if not self.as_published:
            store[_SCALED] = True

    def load_own_variables(self, store: Any) -> None:
        values = {name: store[name] for name in store.keys()}  # noqa: SIM118
        is_scaled = values.pop(_SCALED, None) is not None
        if is_scaled and self.as_published:
            raise ValueError(
                f"Layer {self.name!r} has `as_published=True`, or has loaded weights "
                "that were trained with it, and expects such weights. Build it anew "
                "without that argument. Received: weights trained without it"
            )
        if self.built and not is_scaled and not self.as_published:
            self._become_published()
        super().load_own_variables(values)

    def _become_published(self) -> None:
        """Turns a built layer into its paper's, to suit the weights that it loads."""
        self.as_published = True
        # A model that has run holds compiled steps with the default formulas. A layer
        # has no link to its models, so they are found among all objects.
        for model in gc.get_objects():
            if issubclass(type(model), keras.Model) and self in model._flatten_layers():
                model.train_function = model.test_function = None
                model.predict_function = None


def make_published(model: keras.Layer) -> None:
    """Gives a built model the layers of the papers, as a run of release 0.2 had."""
    for layer in model._flatten_layers():
        if isinstance(layer, Publishable) and not layer.as_published:
            layer._become_published()
