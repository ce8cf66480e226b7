"""Randomly damaged files give a dataset or a DataError, and nothing else."""

import faulthandler
import os
import random
import re
import shutil

import numpy as np
import pytest

from tests.builders import made_up
from tests.builders.forms import FORMS
from tfds_builders import DataError, mimic3_phenotyping, physionet2012, read_stays
from tfds_builders.mimic3_phenotyping import simulate

pytestmark = pytest.mark.filterwarnings("ignore::tfds_builders.DataWarning")
TRIALS = int(os.environ.get("CORRUPTION_TRIALS", 40))
CELLS = [
    *(b"", b" ", b'"', b'""', b",", b"\n", b"\r", b"\0", b"\xff\xfe", b"\xc3", b"NULL"),
    *(b"-1", b"0", b"1e400", b"1e30", b"-1e30", b"nan", b"inf", b"1e-9", b"9" * 30),
    *(b"9" * 18, b"0000-00-00", b"0001-01-01", b"9999-12-31 23:59:59", b"1/2/2100"),
    *(b"13/2/2100 1:00", b"99:99", b"../x", b"<html>", "²٣".encode(), b"[", b"*a"),
]


def corrupt(data, rng):
    at = rng.randrange(len(data) + 1)
    lines = data.splitlines(keepends=True) or [b""]
    line = rng.randrange(len(lines))
    cells = list(re.finditer(rb"[^,\n]+", data))
    kind = rng.choice(["cut", "byte", "gap", "line", "column", "cell", "cell", "cell"])
    if kind == "cut":
        return data[:at]
    if kind == "byte" or not cells:
        return data[:at] + rng.randbytes(1) + data[at + 1 :]
    if kind == "gap":
        return data[:at] + data[at + rng.randrange(60) :]
    if kind == "line":
        return b"".join(
            lines[:line] + lines[line:][:1] * rng.choice([0, 2]) + lines[line + 1 :]
        )
    if kind == "column":
        column, cell = rng.randrange(lines[0].count(b",") + 1), rng.choice(CELLS)
        pattern = rb"(?m)^((?:[^,\n]*,){%d})[^,\n]*" % column
        return lines[0] + re.sub(pattern, lambda m: m[1] + cell, b"".join(lines[1:]))
    chosen = rng.choice(cells)
    return data[: chosen.start()] + rng.choice(CELLS) + data[chosen.end() :]


def attempt(read, *arguments, **options):
    try:
        return read(*arguments, **options)
    except DataError as error:
        assert "\n" not in str(error)
        return None


SOURCES = {
    "tables": (lambda folder: simulate(folder, stays=7), mimic3_phenotyping),
    "benchmark": (made_up.write_benchmark_folder, mimic3_phenotyping),
    "challenge": (made_up.write_challenge, physionet2012),
}


@pytest.fixture
def no_hang():
    faulthandler.dump_traceback_later(60 + 5 * TRIALS, exit=True, file=2)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.mark.parametrize("source", SOURCES)
def test_random_damage(source, tmp_path, no_hang):
    write, package = SOURCES[source]
    valid, folder = write(tmp_path / "valid"), tmp_path / "damaged"
    dataset = package.__name__.rpartition(".")[2]
    outcomes = set()
    for seed in range(TRIALS):
        print("seed", seed)
        rng = random.Random(seed)
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(valid, folder)
        # The list and outcome files are few, and deserve as many trials as the stays.
        paths = sorted(folder.glob(rng.choice(["*.*", "**/*.*"])))
        path = rng.choice([path for path in paths if path.suffix != ".md"])
        if rng.random() < 0.4 and path.suffix != ".yaml" and "set." not in path.name:
            FORMS[rng.choice(sorted(FORMS))](path)
            same = path.stem.lower() + "."
            path = max(
                p for p in path.parent.iterdir() if p.name.lower().startswith(same)
            )
        for _ in range(rng.randint(1, 2)):
            path.write_bytes(corrupt(path.read_bytes(), rng))
        if stays := attempt(read_stays, folder, dataset):
            assert all(np.isfinite(x).all() and x.any(axis=1).all() for _, x in stays)
        if builder := attempt(package.prepare, folder, data_dir=tmp_path / "tfds"):
            assert builder.info.splits.keys() == {"train", "validation", "test"}
        outcomes.add("dataset" if builder else "message")
    assert outcomes == {"dataset", "message"}
