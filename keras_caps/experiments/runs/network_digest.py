"""Tells one network's structure from another's, so that no run resumes with another."""

import hashlib
import json
import warnings
from typing import Any

import keras

# These say where a class is defined or how it computes, not what the network is.
_IGNORED = {
    "build_config",
    "compile_config",
    "dtype",
    "module",
    "registered_name",
    "shared_object_id",
}


def network_digest(model: keras.Model) -> str:
    """A digest of the model's layers, their arguments and their connections.

    It is the same in every process. It does not see the code inside a layer's `call`.
    """
    # Keras numbers unnamed layers across a process, so positions stand in for names.
    positions: dict[str, int] = {}

    def canonical(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            # An argument that a later Keras adds is None or False by default.
            return {
                name: canonical(item, name)
                for name, item in value.items()
                if name not in _IGNORED and item is not None and item is not False
            }
        if isinstance(value, list | tuple):
            return [canonical(item, key) for item in value]
        names_a_layer = key in ("name", "keras_history") or key.endswith("put_layers")
        if isinstance(value, str) and (names_a_layer or value in positions):
            return positions.setdefault(value, len(positions))
        return value

    with warnings.catch_warnings():
        # Keras warns that a lambda is unsafe to load, and nothing is loaded here.
        warnings.simplefilter("ignore")
        config = keras.saving.serialize_keras_object(model)
    text = json.dumps(canonical(config), sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
