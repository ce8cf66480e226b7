"""The arguments that all convolutional layers share."""

from typing import Any

from keras_caps.layers.base import CapsuleLayer
from keras_caps.ops import checks
from keras_caps.ops.geometry import Window

Sizes = int | tuple[int, ...]


class Windowed(CapsuleLayer):
    _arguments: tuple[str, ...] = ("kernel_size", "strides", "padding", "dilation_rate")
    _rank: int

    def __init__(
        self,
        kernel_size: Sizes,
        strides: Sizes,
        padding: str,
        dilation_rate: Sizes,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.kernel_size = self._per_axis("kernel_size", kernel_size)
        self.strides = self._per_axis("strides", strides)
        self.dilation_rate = self._per_axis("dilation_rate", dilation_rate)
        paddings = ("valid", "same", "causal") if self._rank == 1 else ("valid", "same")
        self.padding = checks.one_of("padding", padding, paddings)

    def _per_axis(self, name: str, value: Any) -> tuple[int, ...]:
        values = value if isinstance(value, tuple | list) else [value] * self._rank
        if len(values) != self._rank:
            raise ValueError(
                f"Expected `{name}` to be an integer, or {self._rank} of them. "
                f"Received: {name}={value!r}"
            )
        return tuple(checks.positive_int(name, size) for size in values)

    @property
    def _window(self) -> Window:
        sizes = self.kernel_size, self.strides, self.dilation_rate
        kernel_size, strides, dilation_rate = map(tuple, sizes)
        return Window(kernel_size, strides, dilation_rate, self.padding)

    def _output_grid(self, grid: tuple) -> tuple:
        known = [size if isinstance(size, int) else None for size in grid]
        output = self._window.output_grid(known)
        if any(size is not None and size < 1 for size in output):
            raise ValueError(
                f"{type(self).__name__} expects a grid that holds one window, of "
                f"kernel_size={self.kernel_size} at dilation_rate={self.dilation_rate}."
                f" Received: a grid of {tuple(grid)}"
            )
        return output
