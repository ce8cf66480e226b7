"""The frame that every job runs in."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds

from keras_caps.settings import VERSION
from keras_caps_cli import cohorts, flags, image_data, main
from tests.images import bars, shape_splits, write_idx
from tfds_builders.mimic3_phenotyping import prepare_simulated

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main.main(["--version"])
    assert capsys.readouterr().out == f"keras-caps {VERSION}\n"


@pytest.mark.usefixtures("untraced")
def test_the_image_job_prints_the_accuracy_that_it_stored(tmp_path, capsys):
    folders = [f"--data={write_idx(tmp_path / 'idx')}", f"--out={tmp_path / 'run'}"]
    main.main(["image-classification", *folders, "--network=plain", "--epochs=1"])
    metrics = json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert len(metrics["history"]) == 1
    assert f"Test accuracy: {metrics['test_accuracy']:.2%}." in capsys.readouterr().out


@pytest.mark.parametrize("job", ["shapes-study", "shapes_study"])
def test_a_job_takes_either_spelling_and_shows_the_manuals(job, capsys):
    for words in ["--help"], [job, "--help"]:
        with pytest.raises(SystemExit, match="0"):
            main.main(words)
        shown = capsys.readouterr().out
        assert "shapes-study" in shown and "shapes_study" not in shown


@pytest.mark.parametrize("job", ["phenotyping", "phenotyping_study"])
def test_the_clinical_examples_have_their_jobs_flags(job):
    path = EXAMPLES / f"{job}.py"
    shown = subprocess.check_output([sys.executable, path, "--help"], text=True)
    for action in main.job_parser(path.stem)._actions:
        assert all(flag in shown for flag in action.option_strings)


def test_help_shows_the_simulators_default_size():
    assert prepare_simulated.__kwdefaults__["stays"] == cohorts.SIMULATED_STAYS


def parse(tmp_path, content, *words):
    (tmp_path / "settings.json").write_bytes(content)
    words = ["--settings", str(tmp_path / "settings.json"), *words]
    return flags.parse(main.job_parser("shapes"), words)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_typed_flags_beat_a_settings_file(tmp_path, encoding):
    content = json.dumps({"iterations": 7, "temperature": 0.5, "cooling": None})
    found = parse(tmp_path, content.encode(encoding), "--iterations", "2")
    assert (found.iterations, found.temperature, found.cooling) == (2, 0.5, None)


@pytest.mark.parametrize(
    "content, message",
    [
        (b"{", "cannot read"),
        (b"[1]", "JSON object"),
        (b'{"colour": 1}', "'colour', which is not a flag"),
        (b'{"iterations": 0}', "whole number above 0"),
        (b'{"routing": "EM"}', "invalid choice"),
        (b'{"overwrite": true}', "only be given on the command line"),
    ],
)
def test_a_bad_settings_file_is_explained(tmp_path, capsys, content, message):
    with pytest.raises(SystemExit, match="2"):
        parse(tmp_path, content)
    assert message in capsys.readouterr().err


@pytest.mark.integration
def test_ctrl_c_ends_a_run_cleanly_and_the_output_has_no_noise(tmp_path):
    data, out = write_idx(tmp_path / "idx"), tmp_path / "out"
    words = ["--data", data, "--out", out, "--network", "plain", "--epochs", "9999"]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TF_")}
    with subprocess.Popen(
        [sys.executable, "-m", "keras_caps_cli", "image-classification", *words],
        stderr=subprocess.PIPE,
        text=True,
        env=environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        lines = [process.stderr.readline() for _ in range(3)]
        process.send_signal(signal.SIGINT)
        rest = process.stderr.read()
    assert [line.split()[0] for line in lines] == ["Device:", "Images:", "Epoch"]
    assert process.returncode == 130
    assert "Interrupted" in rest
    assert "Traceback" not in rest


@pytest.mark.usefixtures("untraced")
def test_a_finished_run_is_kept(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        "keras_caps_cli.jobs.shapes.load_shapes", lambda _: shape_splits(32)
    )
    words = ["shapes", "--epochs", "1", "--iterations", "1", "--out", str(tmp_path)]
    main.main(words)
    assert "Test AMI" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="holds a finished run"):
        main.main(words)


class TinyBars(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(shape=(None, None, 1)),
            "label": tfds.features.ClassLabel(num_classes=3),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
        )

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for key, (image, label) in enumerate(zip(*bars(30), strict=True)):
            yield key, {"image": image[:, : 8 + key % 4], "label": int(label)}


def load(*words):
    return image_data.load_images(
        main.job_parser("image_classification").parse_args(words)
    )


def test_a_tfds_dataset_is_resized_and_split_without_overlap():
    splits = load("--dataset", "tiny_bars", "--image-size", "6")
    assert {name: x.shape for name, (x, _) in splits.items()} == {
        "train": (25, 6, 6, 1),
        "validation": (3, 6, 6, 1),
        "test": (2, 6, 6, 1),
    }
    assert len({image.tobytes() for x, _ in splits.values() for image in x}) == 30
    images, labels = splits["train"]
    np.testing.assert_array_equal(images.reshape(25, 3, -1).mean(2).argmax(1), labels)


@pytest.mark.parametrize(
    "name, message", [("tiny_bars", "--image-size"), ("shapes", "one class each")]
)
def test_an_unfit_tfds_dataset_is_explained(name, message):
    with pytest.raises(ValueError, match=message):
        load("--dataset", name)
