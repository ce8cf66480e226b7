"""Imports point one way, and the light entry points stay light."""

import ast
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A part may import those before it.
ORDER = [
    "settings",
    "backend",
    "ops",
    "layers",
    "compat",
    "losses",
    "models",
    "experiments",
    "tuning",
]
OWN = ("keras_caps", "keras_caps_cli", "tfds_builders", "benchmarks", "tests")


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def wrong_imports(paths, allowed):
    assert paths
    return [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in paths
        for name in imported(path)
        if name.split(".")[0] in OWN and not f"{name}.".startswith(allowed)
    ]


@pytest.mark.parametrize("part", ORDER)
def test_the_library_imports_one_way(part):
    folder = ROOT / "keras_caps"
    paths = [*folder.glob(f"{part}/**/*.py"), *folder.glob(f"{part}.py")]
    allowed = tuple(f"keras_caps.{name}." for name in ORDER[: ORDER.index(part) + 1])
    if part == "experiments":
        allowed += ("tfds_builders.",)
    assert wrong_imports(paths, allowed) == []


@pytest.mark.parametrize(
    "part, below",
    [("data", []), ("report", ["data"]), ("jobs", ["data", "report"])],
)
def test_clinical_imports_run_from_the_study_to_the_jobs_the_report_and_the_data(
    part, below
):
    folder = ROOT / "keras_caps" / "experiments" / "clinical"
    paths = list(folder.glob("*.py" if part == "jobs" else f"{part}/*.py"))
    own = [path.stem for path in paths] if part == "jobs" else [part]
    allowed = [f"keras_caps.experiments.clinical.{name}." for name in own + below]
    allowed += [f"keras_caps.{name}." for name in ORDER[: ORDER.index("experiments")]]
    allowed += ["keras_caps.experiments.runs.", "tfds_builders."]
    assert wrong_imports(paths, tuple(allowed)) == []


def test_what_all_runs_share_knows_no_task():
    paths = list(ROOT.glob("keras_caps/experiments/runs/*.py"))
    allowed = [f"keras_caps.{name}." for name in ORDER[: ORDER.index("models")]]
    assert wrong_imports(paths, (*allowed, "keras_caps.experiments.runs.")) == []


def test_one_module_has_the_private_names_of_keras_tuner():
    import keras_tuner

    owners = [keras_tuner.Tuner, keras_tuner.oracles.HyperbandOracle]
    owners += [keras_tuner.HyperParameters()]
    private = {name for x in owners for name in dir(x) if re.match("_[a-z]", name)}
    users = {
        path.name
        for path in ROOT.glob("keras_caps/tuning/*.py")
        if private & set(re.findall(r"\.(\w+)", path.read_text()))
        or re.search(r"keras_tuner\.(src|engine)", path.read_text())
    }
    assert users == {"tuner_internals.py"}


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("examples/*.py")), ids=lambda p: p.stem
)
def test_an_example_imports_only_public_names(path):
    for name in imported(path):
        package, _, member = name.rpartition(".")
        if package.split(".")[0] in OWN:
            assert member in importlib.import_module(package).__all__, name


def test_the_builders_stand_alone():
    paths = list(ROOT.glob("tfds_builders/**/*.py"))
    assert wrong_imports(paths, ("tfds_builders.",)) == []


def new_modules(setup, code):
    script = (
        f"import sys\n{setup}\nbefore = set(sys.modules)\n{code}\n"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=ROOT, text=True
    )
    return set(output.splitlines()[-1].split()) - set(sys.stdlib_module_names)


@pytest.mark.integration
def test_importing_the_library_adds_nothing_to_keras_and_numpy():
    assert new_modules("import keras, numpy", "import keras_caps") == {"keras_caps"}


def test_reading_the_flags_loads_no_package():
    code = "from keras_caps_cli.main import *\n[job_parser(name) for name in JOBS]"
    code += "\nassert 'keras_caps' not in sys.modules"
    assert new_modules("", code) == {"keras_caps_cli", "keras_caps"}  # its settings
