"""Flag types, and the flags that every training job has."""

import argparse
import json
import math
from collections.abc import Sequence
from pathlib import Path

ROUTINGS = ("spectral", "em", "dynamic", "agglomerative")


def positive_int(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0: {text!r}")
    return int(text)


def positive_float(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0: {text!r}")
    return number


def seed_number(text: str) -> int:
    if not text.strip().isdecimal() or int(text) >= 2**31:
        raise argparse.ArgumentTypeError(
            f"expected a whole number from 0 to {2**31 - 1}: {text!r}"
        )
    return int(text)


def add_run_flags(
    parser: argparse.ArgumentParser,
    *,
    out: str | Path,
    devices: bool = True,
) -> None:
    group = parser.add_argument_group("the run")
    group.add_argument(
        "--out",
        type=Path,
        default=Path(out),
        metavar="FOLDER",
        help="where results go; an unfinished run there resumes (default: %(default)s)",
    )
    group.add_argument(
        "--overwrite", action="store_true", help="replace the run in --out"
    )
    group.add_argument(
        "--seed", type=seed_number, default=0, metavar="N", help="(default: 0)"
    )
    group.add_argument(
        "--mixed-precision",
        action="store_true",
        help="compute in float16 on a GPU and in bfloat16 on a CPU",
    )
    if devices:
        group.add_argument(
            "--all-devices",
            action="store_true",
            help="split each batch over all of this machine's GPUs",
        )
    group.add_argument(
        "--settings",
        type=Path,
        metavar="FILE",
        help="a JSON object of values for the flags not given, as `tune` writes it",
    )


def parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """Parses `argv`, with a `--settings` file standing in for flags not given."""
    flags = parser.parse_args(argv)
    if getattr(flags, "settings", None) is None:
        return flags
    try:
        # Bytes, so that JSON detects a byte-order mark and UTF-16.
        settings = json.loads(flags.settings.read_bytes())
    except (OSError, ValueError) as error:
        parser.error(f"cannot read the settings in {flags.settings}: {error}")
    if not isinstance(settings, dict):
        parser.error(f"{flags.settings} must hold a JSON object of flags and values")

    # Going through the parser gives the file's values the same checks as typed ones.
    actions = {action.dest: action for action in parser._actions}
    words: list[str] = []
    for name, value in settings.items():
        if name not in vars(flags):
            parser.error(f"{flags.settings} sets {name!r}, which is not a flag here")
        if name in ("overwrite", "out", "settings"):
            parser.error(
                f"{flags.settings}: {name!r} can only be given on the command line"
            )
        flag = actions[name].option_strings[0]
        if actions[name].nargs == 0:
            if not isinstance(value, bool):
                parser.error(f"{flags.settings}: {name!r} must be true or false")
            parser.set_defaults(**{name: value})
        elif isinstance(value, list):
            words += [flag, *map(str, value)]
        elif value is not None:
            words.append(f"{flag}={value}")
    return parser.parse_args([*words, *argv])
