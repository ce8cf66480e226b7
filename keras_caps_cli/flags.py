"""Flag types, and the flags that every training job has."""

import argparse
import contextlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from keras_caps.settings import COUNT, POSITIVE, SEED, Numbers, routings_with


def number_in(allowed: Numbers) -> Callable[[str], Any]:
    """A flag's type."""

    def number(text: str) -> float:
        with contextlib.suppress(ValueError):
            value = int(text) if allowed.whole else float(text)
            if value in allowed:
                return value
        raise argparse.ArgumentTypeError(f"expected {allowed}: {text!r}")

    return number


positive_int, positive_float = number_in(COUNT), number_in(POSITIVE)


class _OneDeviceEach(argparse._StoreTrueAction):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        parser.error(
            "--all-devices is not for a search, which is faster with a trial on each "
            "GPU: give --workers their number"
        )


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
        "--seed",
        type=number_in(SEED.range),
        default=SEED.default,
        metavar="N",
        help="(default: %(default)s)",
    )
    group.add_argument(
        "--mixed-precision",
        action="store_true",
        help="compute in float16 on a GPU and in bfloat16 on a CPU",
    )
    group.add_argument(
        "--all-devices",
        action="store_true" if devices else _OneDeviceEach,
        help="split each batch over all of this machine's GPUs"
        if devices
        else "refused: see --workers",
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
    for name, value in _without_replaced_routing(settings, flags, argv).items():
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
            # A setting's switch has a second flag, which starts with --no-.
            words += [flag] if value else actions[name].option_strings[1:]
        elif isinstance(value, list):
            words += [flag, *map(str, value)]
        elif value is not None:
            words.append(f"{flag}={value}")
    return parser.parse_args([*words, *argv])


def _without_replaced_routing(
    settings: dict[str, Any], flags: argparse.Namespace, argv: Sequence[str]
) -> dict[str, Any]:
    """A routing that is typed replaces the file's, with the settings of its own."""
    typed = {word.partition("=")[0] for word in argv}
    for choice in "model", "routing":
        if f"--{choice}" in typed and choice in settings:
            return {
                name: value
                for name, value in settings.items()
                if not (users := routings_with(name)) or getattr(flags, choice) in users
            }
    return settings
