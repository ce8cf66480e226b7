"""Makes `keras_caps.settings` importable without `keras_caps`, which loads Keras.

Python runs a package's `__init__` only for a module that is not yet in `sys.modules`.
The package, once it is imported, finds and uses this same module.
"""

import importlib.machinery
import importlib.util
import sys

_NAME = "keras_caps.settings"

if _NAME not in sys.modules:
    _package = importlib.util.find_spec("keras_caps")
    assert _package
    _folders = _package.submodule_search_locations
    _spec = importlib.machinery.PathFinder.find_spec(_NAME, _folders)
    assert _spec and _spec.loader
    sys.modules[_NAME] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[_NAME])
