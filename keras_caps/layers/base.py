"""What every layer here shares: its configuration and its weights' options."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import keras
from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops.vectors import routing_dtype

_Class = TypeVar("_Class", bound=Callable)
_OPTION_KINDS: dict[str, Any] = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}


def saveable(cls: _Class) -> _Class:
    register: Callable[[_Class], _Class] = keras.saving.register_keras_serializable(
        "keras_caps"
    )
    return register(cls)


def normal(variance: float) -> keras.initializers.Initializer:
    return keras.initializers.RandomNormal(stddev=math.sqrt(variance))


def _fan(mode: str, rows: int, columns: int) -> float:
    return {"fan_in": rows, "fan_out": columns}.get(mode, (rows + columns) / 2)


class CapsuleLayer(keras.layers.Layer):
    """Computes in float32 or wider, and gives poses in the policy's dtype."""

    # The attributes that `get_config` stores, beside the weights' options.
    _arguments: tuple[str, ...] = ()

    def __init__(self, **kwargs: Any) -> None:
        kwargs.setdefault("autocast", False)
        super().__init__(**kwargs)
        self._option_names: tuple[str, ...] = ()

    @property
    def _wide_dtype(self) -> str:
        return routing_dtype(self.compute_dtype)

    def _wide(self, x: Tensor) -> Tensor:
        return ops.cast(ops.convert_to_tensor(x), self._wide_dtype)

    def _narrow(self, x: Tensor) -> Tensor:
        return ops.cast(x, self.compute_dtype)

    def _as_capsules(self, pose: Tensor, activation: Tensor, *rest: Tensor) -> Tensors:
        """The activation stays wide, since half precision rounds 0.999 to 1."""
        return self._narrow(pose), self._wide(activation), *map(self._narrow, rest)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        spec = super().compute_output_spec(*args, **kwargs)
        if not isinstance(spec, tuple):
            return spec
        return spec[0], keras.KerasTensor(spec[1].shape, self._wide_dtype), *spec[2:]

    def _set_weight_options(
        self, group: str, initializer: Any, regularizer: Any, constraint: Any
    ) -> None:
        """Sets the attributes `<group>_initializer` and so on."""
        values = initializer, regularizer, constraint
        for (kind, module), value in zip(_OPTION_KINDS.items(), values, strict=True):
            setattr(self, f"{group}_{kind}", module.get(value))
            self._option_names += (f"{group}_{kind}",)

    def _weight_options(self, *groups: str) -> dict[str, Any]:
        return {
            name: getattr(self, name)
            for name in self._option_names
            if name.rpartition("_")[0] in groups
        }

    def _add_weight_of(
        self, group: str, name: str, shape: Sequence[int], initializer: Any = None
    ) -> keras.Variable:
        return self.add_weight(
            name=name,
            shape=tuple(shape),
            initializer=initializer or getattr(self, f"{group}_initializer") or "zeros",
            regularizer=getattr(self, f"{group}_regularizer"),
            constraint=getattr(self, f"{group}_constraint"),
            autocast=False,
        )

    def _add_matrices(
        self, name: str, shape: Sequence[int], rows_axis: int, default: Any
    ) -> keras.Variable:
        """Adds a kernel that is a stack of matrices, over `rows_axis` and the last.

        Keras's initialisers would take the other axes for a convolution's receptive
        field and make the values far too small, so they are scaled for one matrix.
        """
        initializer = self.kernel_initializer or default
        rows, columns = shape[rows_axis], shape[-1]
        stack = [size for axis, size in enumerate(shape[:-1]) if axis != rows_axis]

        def initialize(shape: Sequence[int], dtype: str) -> Tensor:
            if isinstance(initializer, keras.initializers.Identity):
                matrices = initializer((rows, columns), dtype=dtype)
                matrices = ops.broadcast_to(matrices, (*stack, rows, columns))
                return ops.moveaxis(matrices, -2, rows_axis)
            values = initializer(shape, dtype=dtype)
            if isinstance(initializer, keras.initializers.VarianceScaling):
                seen = _fan(initializer.mode, *shape[-2:]) * math.prod(shape[:-2])
                return values * math.sqrt(seen / _fan(initializer.mode, rows, columns))
            return values

        return self._add_weight_of("kernel", name, shape, initialize)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        # A masked capsule has become zero, so later layers need no mask to skip it.
        return None

    def rematerialized_call(self, layer_call: Callable, *_: Any, **__: Any) -> Callable:
        # Under `keras.RematScope`, running `call` twice would count a step twice. A
        # routing recomputes its own insides instead, and the other layers store little.
        return layer_call

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        for name in self._arguments:
            value = getattr(self, name)
            config[name] = (
                value
                if isinstance(value, tuple)
                else keras.saving.serialize_keras_object(value)
            )
        for name in self._option_names:
            value, module = getattr(self, name), _OPTION_KINDS[name.rpartition("_")[2]]
            config[name] = None if value is None else module.serialize(value)
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        objects = {
            name: keras.saving.deserialize_keras_object(value)
            for name, value in config.items()
            if name in cls._arguments and isinstance(value, dict)
        }
        return cls(**{**config, **objects})
