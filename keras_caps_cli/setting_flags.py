"""A flag for each of a task's settings, named as the library's keyword."""

import argparse
from collections.abc import Collection
from typing import Any

from keras_caps.settings import SWITCH, Numbers, Setting, Task
from keras_caps_cli.flags import number_in


def add_setting_flags(
    parser: argparse.ArgumentParser, task: Task, without: Collection[str] = ()
) -> None:
    """A number or switch that is not given is None. `--seed` is a flag of the run."""
    for title, settings in ("the network", task.network), ("training", task.training):
        group = parser.add_argument_group(title)
        for setting in settings:
            if setting.name not in (*without, "seed"):
                flag, options = _flag(setting, task)
                group.add_argument(flag, dest=setting.name, **options)


def given(
    flags: argparse.Namespace, task: Task, without: Collection[str] = ()
) -> dict[str, Any]:
    values = {n: getattr(flags, n) for n in task.settings if n not in without}
    return {name: value for name, value in values.items() if value is not None}


def _flag(setting: Setting, task: Task) -> tuple[str, dict[str, Any]]:
    name, allowed = setting.name.replace("_", "-"), setting.range
    if allowed is SWITCH:
        # Without the flag the value is None, which leaves it to a preset or a record.
        text = setting.help + _shown_default(setting, task)
        return f"--{name}", {"action": argparse.BooleanOptionalAction, "help": text}
    options: dict[str, Any] = {"help": setting.help + _shown_default(setting, task)}
    if isinstance(allowed, Numbers):
        options |= {
            "type": number_in(allowed),
            "metavar": "N" if allowed.whole else "X",
        }
    else:
        options |= {"choices": allowed, "default": task.defaults()[setting.name]}
    return f"--{name}", options


def _shown_default(setting: Setting, task: Task) -> str:
    presets = {key: task.defaults(key)[setting.name] for key in task.presets}
    presets = {k: v for k, v in presets.items() if v != task.defaults()[setting.name]}
    parts = [] if setting.default is None else [str(setting.default)]
    parts += [
        f"{k}: {v}" for k, v in {**setting.by, **presets}.items() if v is not None
    ]
    shown = setting.shown or "; ".join(parts)
    return f" (default: {shown})" if shown else ""
