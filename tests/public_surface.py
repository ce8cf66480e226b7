"""Lists the promised names, signatures and flags.

To record an addition: python -m tests.public_surface > tests/stored/public_surface.txt
"""

import importlib
import inspect

from keras_caps_cli import main

MODULES = (
    "keras_caps",
    "keras_caps.ops",
    "keras_caps.layers",
    "keras_caps.compat.bojone",
    "keras_caps.compat.guo",
    "keras_caps.compat.kaggle",
    "keras_caps.losses",
    "keras_caps.models",
    "keras_caps.experiments",
    "keras_caps.tuning",
    "keras_caps_cli",
    "tfds_builders",
    "tfds_builders.mimic3_mortality",
    "tfds_builders.mimic3_phenotyping",
    "tfds_builders.mimic4_mortality",
    "tfds_builders.mimic4_phenotyping",
    "tfds_builders.physionet2012",
    "tfds_builders.shapes",
)
# Keras and KerasTuner define these.
INHERITED = {
    "build",
    "call",
    "compute_mask",
    "compute_output_shape",
    "from_config",
    "get_config",
}


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return found.replace(parameters=bare, return_annotation=found.empty)


def is_ours(value):
    return getattr(value, "__module__", "").startswith(("keras_caps", "tfds_builders"))


def describe(name, value):
    if inspect.isfunction(value) or inspect.ismethod(value):
        yield f"{name}{signature(value)}"
    elif inspect.isclass(value):
        own_init = is_ours(value.__init__)
        yield f"{name}{signature(value) if own_init else ''}"
        for member, method in vars(value).items():
            method = getattr(method, "__func__", method)
            if not member.startswith("_") and member not in INHERITED:
                if inspect.isfunction(method):
                    yield f"{name}.{member}{signature(method)}"
                elif isinstance(method, property):
                    yield f"{name}.{member}"
    else:
        yield name


def lines():
    described = set()
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            value, full_name = getattr(module, name), f"{module.__name__}.{name}"
            yield from (
                [full_name] if id(value) in described else describe(full_name, value)
            )
            described.add(id(value))
    for job in main.JOBS:
        for action in main.job_parser(job)._actions[1:]:
            choices = f" {{{','.join(action.choices)}}}" if action.choices else ""
            flag = " ".join(action.option_strings) or action.dest
            yield f"keras-caps {job} {flag}{choices}"


if __name__ == "__main__":
    print(*lines(), sep="\n")
