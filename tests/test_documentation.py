"""Runs the code in the README, the docs and the docstrings."""

import doctest
import importlib
import re
import shlex
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_caps
from keras_caps_cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCES = sorted(
    [*ROOT.glob("keras_caps/**/*.py"), *ROOT.glob("tfds_builders/**/*.py")]
)
# A block marked `py` needs the reader's own files or hardware, and is only compiled.
BLOCK = re.compile(r"^```(python|py)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(
    r"^(?:keras-caps |python examples/)([a-z_-]+)(?:\.py)?(.*)", re.MULTILINE
)


def over(paths, marker):
    found = [path for path in paths if re.search(marker, path.read_text())]
    return pytest.mark.parametrize(
        "path", found, ids=lambda p: str(p.relative_to(ROOT))
    )


@over(PAGES, BLOCK)
def test_a_pages_code_runs(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "page"}
    for language, source in BLOCK.findall(path.read_text()):
        code = compile(source, path.name, "exec")
        if language == "python":
            exec(code, namespace)


@over(PAGES, COMMAND)
def test_a_pages_commands_have_real_flags(path):
    for job, words in COMMAND.findall(path.read_text().replace("\\\n", " ")):
        job = job.replace("-", "_")
        if job in main.JOBS:  # the others are prose that starts with the name
            main.job_parser(job).parse_args(shlex.split(words, comments=True))


@over(SOURCES, ">>> ")
def test_a_modules_examples_run(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
    )
    names = {"keras": keras, "keras_caps": keras_caps, "np": np}
    results = doctest.testmod(module, globs=names)
    assert results.attempted
    assert not results.failed
