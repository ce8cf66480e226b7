"""Runs the code in the README, the docs and the docstrings."""

import doctest
import importlib.util
import re
import shlex
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_caps
from keras_caps_cli import main
from tests import readers_files

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCES = sorted(
    [*ROOT.glob("keras_caps/**/*.py"), *ROOT.glob("tfds_builders/**/*.py")]
)
# A block marked `py` needs the reader's own files, or an extra.
BLOCK = re.compile(r"^```(python|py)\n(.*?)^```", re.MULTILINE | re.DOTALL)
BACKEND = re.compile(r'"KERAS_BACKEND"\] = "(\w+)"')
COMMAND = re.compile(
    r"^(?:keras-caps |python examples/)([a-z_-]+)(?:\.py)?(.*)", re.MULTILINE
)


def over(paths, marker):
    found = [path for path in paths if re.search(marker, path.read_text())]
    return pytest.mark.parametrize(
        "path", found, ids=lambda p: str(p.relative_to(ROOT))
    )


def run_blocks(path, languages, namespace):
    for language, source in BLOCK.findall(path.read_text()):
        if language in languages and not BACKEND.search(source):
            exec(compile(source, path.name, "exec"), namespace)


@over(PAGES, "```python")
def test_a_pages_code_runs(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_blocks(path, ["python"], {"__name__": "page"})


@pytest.mark.slow
@over(PAGES, "```py\n")
def test_a_pages_code_runs_on_the_readers_files(path, shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    names = getattr(readers_files, path.stem.replace("-", "_"))(shared) or {}
    run_blocks(path, ["python", "py"], names | {"__name__": "page"})


@pytest.mark.integration
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_the_loop_for_another_backend_runs(backend):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"{backend} is not installed")
    blocks = BLOCK.findall((ROOT / "docs" / "layers.md").read_text())
    (source,) = (code for _, code in blocks if backend in BACKEND.findall(code))
    subprocess.run([sys.executable, "-c", source], cwd=ROOT, check=True)


def test_the_readmes_links_lead_to_a_page_and_a_heading():
    links = re.findall(r"\]\(([^):#]+)#?([^)]*)\)", PAGES[0].read_text())
    assert links
    for name, anchor in links:
        headings = re.findall(r"^#+ (.*)", (ROOT / name).read_text(), re.MULTILINE)
        anchors = [
            re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings
        ]
        assert anchor in ["", *anchors], name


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
