"""The routing layers by name, as `settings.ALGORITHMS` registers them."""

import pkgutil

from keras_caps.layers.routing import Routing
from keras_caps.settings import ALGORITHMS

ROUTINGS: dict[str, type[Routing]] = {
    name: pkgutil.resolve_name(entry.layer) for name, entry in ALGORITHMS.items()
}
