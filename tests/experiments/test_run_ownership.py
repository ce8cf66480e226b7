"""A run deletes and replaces only what it wrote, and says when it is damaged."""

import errno
import json

import numpy as np
import pytest
from tensorboard.summary import Writer

from keras_caps.experiments import InputError
from keras_caps.experiments.runs import training
from keras_caps.experiments.runs.run_folder import RunFolder

ROW = {"epoch": 1, "best_epoch": 1, "loss": 0.5}


def listing(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


def overwrite(folder, **options):
    with RunFolder(folder, {}, overwrite=True, **options):
        return listing(folder) - {"run.json"}


def interrupt(folder, settings, **options):
    with (
        pytest.raises(KeyboardInterrupt),
        RunFolder(folder, settings, **options) as run,
    ):
        run.write_json("progress.json", 1)
        raise KeyboardInterrupt


def edit_record(folder, change):
    record = json.loads((folder / "run.json").read_text())
    change(record)
    (folder / "run.json").write_text(json.dumps(record, indent=2))


def as_first_released(record):
    record["keras_caps_run_format"] = 1
    del record["files_inside"], record["defaults"]


def log_as_first_released(run, row):
    writer = Writer(str(run.claim("tensorboard")))
    for name, value in row.items():
        writer.add_scalar(name, value, step=1)
    writer.close()


@pytest.mark.parametrize("of_first_release", [False, True])
def test_overwriting_keeps_files_that_only_look_like_logs(tmp_path, of_first_release):
    log = log_as_first_released if of_first_release else training._log
    with RunFolder(tmp_path, {}) as study:
        log(study, ROW)
        for name in ("seed0", "seed1"):
            with RunFolder(study.claim(name), {}) as run:
                log(run, ROW)
    if of_first_release:
        for folder in (tmp_path, tmp_path / "seed0", tmp_path / "seed1"):
            edit_record(folder, as_first_released)
    ours = {name for name in listing(tmp_path) if "tfevents" in name}
    assert len(ours) == 3
    (tmp_path / "tensorboard/events.out.tfevents.mine").touch()
    (tmp_path / "seed0/events.out.tfevents.mine").touch()
    writer = Writer(str(tmp_path / "tensorboard"))
    writer.add_scalar("my_metric", 1.0, step=1)
    writer.close()
    mine = {name for name in listing(tmp_path) if "tfevents" in name} - ours
    assert overwrite(tmp_path) == mine | {"tensorboard", "seed0"}


def test_a_copy_of_another_runs_log_is_kept(tmp_path):
    for epoch, name in enumerate("ab", start=1):
        with RunFolder(tmp_path / name, {}) as run:
            training._log(run, ROW | {"epoch": epoch})
    (log,) = (tmp_path / "b/tensorboard").iterdir()
    log.rename(tmp_path / "a/tensorboard" / log.name)
    assert overwrite(tmp_path / "a") == {"tensorboard", f"tensorboard/{log.name}"}


def test_files_in_subfolders_are_the_runs_once_it_owns_them(tmp_path):
    with RunFolder(tmp_path, {}) as run:
        for trial in ("trial_0", "trial_1"):
            (tmp_path / "tuner" / trial).mkdir(parents=True)
            (tmp_path / "tuner" / trial / "trial.json").touch()
        run.own(tmp_path.glob("tuner/*/trial.json"))
    (tmp_path / "tuner/trial_1/notes.txt").touch()
    assert overwrite(tmp_path) == {"tuner", "tuner/trial_1", "tuner/trial_1/notes.txt"}


def test_an_output_that_the_run_never_wrote_is_the_users(tmp_path):
    interrupt(tmp_path, {}, outputs=("model.keras",))
    (tmp_path / "model.keras").write_text("mine")
    for options in ({}, {"overwrite": True}):
        with (
            pytest.raises(InputError, match="model.keras was not written by this run"),
            RunFolder(tmp_path, {}, outputs=("model.keras",), **options),
        ):
            pass
    assert listing(tmp_path) == {"run.json", "progress.json", "model.keras"}
    assert overwrite(tmp_path) == {"model.keras"}


def test_a_linked_log_folder_stays_linked(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "run").mkdir()
    (tmp_path / "run/tensorboard").symlink_to(tmp_path / "elsewhere")
    with RunFolder(tmp_path / "run", {}) as run:
        training._log(run, ROW)
    overwrite(tmp_path / "run")
    assert len(list((tmp_path / "run/tensorboard").iterdir())) == 1


def test_a_setting_that_the_record_lacks_does_not_stop_the_run(tmp_path):
    interrupt(tmp_path, {"seed": 1})
    with pytest.raises(InputError, match="warmup was 0 and is now 5"):
        RunFolder(
            tmp_path, {"seed": 1, "warmup": 5}, defaults={"warmup": 0}
        ).__enter__()
    interrupt(tmp_path, {"seed": 1, "warmup": 0})
    with pytest.raises(InputError, match="warmup was 0 and is now 5"):
        RunFolder(tmp_path, {"seed": 1, "warmup": 5}).__enter__()


def test_a_partly_deleted_run_is_not_resumed(tmp_path):
    interrupt(tmp_path, {"seed": 1})
    edit_record(tmp_path, lambda record: record["settings"].clear())
    with pytest.raises(InputError, match="partly deleted.*--overwrite"):
        RunFolder(tmp_path, {"seed": 1}).__enter__()
    assert overwrite(tmp_path) == set()


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text.replace('"progress.json"', "1"),
        lambda text: text.replace('"progress.json"', '"../progress.json"'),
        lambda text: text.replace('"finished"', '"f"'),
        lambda text: text[: len(text) // 2],
        lambda text: text[:9],
        lambda text: "",
        lambda text: "\0" * len(text),
    ],
)
def test_a_damaged_record_is_named_with_the_way_out(tmp_path, damage, replace):
    interrupt(tmp_path, {})
    (tmp_path / "run.json").write_text(damage((tmp_path / "run.json").read_text()))
    with pytest.raises(InputError, match="run.json is damaged.*another folder.*delete"):
        RunFolder(tmp_path, {}, overwrite=replace).__enter__()
    assert listing(tmp_path) == {"run.json", "progress.json"}


def test_a_damaged_result_is_named_with_the_way_out(tmp_path):
    with RunFolder(tmp_path, {}) as run, run.writing("scores.npy") as path:
        path.write_bytes(b"\x93NUM")
    with (
        pytest.raises(InputError, match="scores.npy is missing or damaged. Delete"),
        run.reading("scores.npy") as path,
    ):
        np.load(path)


def test_a_full_disk_names_the_file(tmp_path):
    with (
        pytest.raises(OSError, match="No space left on device: .*/model.keras"),
        RunFolder(tmp_path, {}) as run,
        run.writing("model.keras"),
    ):
        raise OSError(errno.ENOSPC, "a library's own words")
