"""Finds the job, reads its flags, and turns failures into one message."""

import argparse
import contextlib
import importlib
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from keras_caps.settings import VERSION
from keras_caps_cli import jobs
from keras_caps_cli.flags import parse
from keras_caps_cli.startup import on_all_devices, start_backend

JOBS = tuple(module.name for module in pkgutil.iter_modules(jobs.__path__))
INTERRUPTED = 130


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{jobs.__name__}.{name}")


def job_parser(name: str, prog: str | None = None) -> argparse.ArgumentParser:
    # An abbreviation would stop working as soon as a similar flag is added.
    parser = argparse.ArgumentParser(
        prog=prog, description=_module(name).__doc__, allow_abbrev=False
    )
    _module(name).add_flags(parser)
    parser.set_defaults(job=name)
    return parser


def settings(flags: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments that a training job's flags give its Python function."""
    return _module(flags.job).settings(flags)


def _is_bad_input(error: Exception) -> bool:
    from keras_caps.experiments import InputError
    from tfds_builders import DataError

    return isinstance(error, OSError | InputError | DataError)


@contextlib.contextmanager
def job(
    name: str, argv: Sequence[str] | None = None, *, prog: str | None = None
) -> Iterator[argparse.Namespace]:
    """Gives the flags of the job `name`, with the backend ready for it.

    Inside the block, bad input ends the process with a message and status 1, and
    Ctrl-C with status 130.
    """
    flags = parse(job_parser(name, prog), sys.argv[1:] if argv is None else argv)
    try:
        device = start_backend(mixed_precision=getattr(flags, "mixed_precision", False))
        spread = getattr(flags, "all_devices", False)
        with on_all_devices() if spread else contextlib.nullcontext(1) as count:
            print(f"Device: {count} {device}", file=sys.stderr)
            yield flags
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command again to go on.", file=sys.stderr)
        raise SystemExit(INTERRUPTED) from None
    except Exception as error:
        if not _is_bad_input(error):
            raise
        raise SystemExit(f"error: {error}") from None


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="keras-caps",
        description="Trains, tunes and applies capsule networks.",
        epilog="`keras-caps JOB --help` lists a job's flags.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {VERSION}")
    choices = parser.add_subparsers(dest="job", required=True, metavar="JOB")
    for name in JOBS:
        summary = (_module(name).__doc__ or "").partition("\n")[0]
        choices.add_parser(name.replace("_", "-"), help=summary)
    # A job may be spelled with underscores too, as its example is.
    typed = parser.parse_args([word.replace("_", "-") for word in words[:1]]).job
    name = typed.replace("-", "_")
    with job(name, words[1:], prog=f"keras-caps {typed}") as flags:
        _module(name).run(flags)
