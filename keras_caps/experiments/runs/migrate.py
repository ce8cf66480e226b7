"""Upgrades the run folders of earlier releases. No other module knows their format.

When a release adds a setting or changes a default, it raises `FORMAT`, and says here
what the setting was for the runs of before.
"""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

FORMAT = 2
# What the runs of versions 0.1 and 0.2, which both wrote format 1, did unless their
# record says otherwise. Each job takes the names that it knows.
_DEFAULTS_OF_FORMAT_1 = {
    "as_published": True,
    "folds": None,
    "hand_over": "network",
    "reading": 1,
    "recalibrated": False,
    "routings": None,
}
_LOG_NAME = re.compile(r"events\.out\.tfevents\.\d+\..+\.\d+\.\d+")
# The first bytes of each table that the studies of shapes and objects wrote.
_STUDY_TABLES = {
    "table.csv": (b"method,iterations,test_ami,", b"scene,measure,head,"),
    "temperatures.csv": (b"routing,schedule,temperature,",),
    "tuning.csv": (b"head,trial,",),
}


def upgraded(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The record of the run in `folder`, in today's format."""
    if record["keras_caps_run_format"] == FORMAT:
        return record
    defaults = dict(_DEFAULTS_OF_FORMAT_1)
    if "tuner" in record["settings"]:
        # A search recorded no reading. A trial of version 0.1 has its own in its
        # weights, and every other trial had that of version 0.2.
        defaults["reading"] = 2
    changes = {"keras_caps_run_format": FORMAT, "defaults": defaults}
    if "files_inside" not in record:
        has_logs = "tensorboard" in record["files"]
        changes["files_inside"] = _unlisted_logs(folder) if has_logs else []
    return record | changes


def _unlisted_logs(folder: Path) -> list[str]:
    """Version 0.1 did not list its TensorBoard logs, so their content has to tell."""
    return [
        f"tensorboard/{log.name}"
        for log in sorted((folder / "tensorboard").glob("events.*"))
        if _LOG_NAME.fullmatch(log.name)
        and log.is_file()
        and log.stat().st_size < 1 << 16
        and b"best_epoch" in log.read_bytes()
    ]


def defaults_of_study(folder: Path) -> dict[str, Any]:
    """In format 1, only the runs of a study of shapes or objects had records."""
    for path in folder.glob("*/run.json"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if json.loads(path.read_bytes())["keras_caps_run_format"] == 1:
                return dict(_DEFAULTS_OF_FORMAT_1)
    return {}


def files_of_study(folder: Path) -> list[str]:
    """The tables and the figure that such a study wrote without recording them."""
    names = [
        name
        for name, headers in _STUDY_TABLES.items()
        if (folder / name).is_file()
        and (folder / name).read_bytes().startswith(headers)
    ]
    return [*names, "temperatures.png"] if "temperatures.csv" in names else names
