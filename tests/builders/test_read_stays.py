import shutil

import pytest

from tests.builders import made_up
from tests.builders.helpers import assert_same_stays, examples, refused
from tfds_builders import DataWarning, read_stays
from tfds_builders.icu.channels import Channels
from tfds_builders.mimic3_phenotyping import prepare

MIMIC = "mimic3_phenotyping"


@pytest.mark.parametrize("config", ["benchmark", "clean"])
def test_raw_tables_need_no_diagnoses_or_resources(simulated, tmp_path, config):
    left_out = shutil.ignore_patterns("*ICD*", "*set.csv", "*.yaml")
    folder = shutil.copytree(simulated, tmp_path / "new", ignore=left_out)
    expected = examples(prepare(simulated, config=config))
    assert_same_stays(
        read_stays(folder, f"{MIMIC}/{config}"),
        {name: example["series"] for name, example in expected.items()},
    )


def test_length_comes_from_a_list_file_or_else_the_last_line(tmp_path):
    path = next(made_up.write_benchmark_folder(tmp_path / "b").glob("test/4_*"))
    [(name, listed)] = read_stays(path, MIMIC)
    [(_, alone)] = read_stays(shutil.copy(path, tmp_path), MIMIC)
    assert name == path.name and (len(listed), len(alone)) == (5, 2)
    assert (listed[:2] == alone).all() and alone[0, 50] == 84


def test_equal_names_in_two_folders_are_told_apart(tmp_path):
    for ward in "ab":
        made_up.write_stay_file(tmp_path / ward / "bed.csv", [{"Hours": 0, "pH": 7.2}])
    assert list(dict(read_stays(tmp_path, MIMIC))) == ["a/bed.csv", "b/bed.csv"]


def test_clean_mends_what_a_stay_file_allows(tmp_path):
    line = {"Hours": 1, "Fraction inspired oxygen": 0.005, "Heart Rate": 900}
    path = made_up.write_stay_file(tmp_path / "stay.csv", [line])
    [(_, [step])] = read_stays(path, f"{MIMIC}/clean")
    step = dict(zip(Channels(clean=True).names, step, strict=True))
    assert step["Fraction inspired oxygen"] == 0.5 and step["mask->Heart Rate"] == 0


def test_text_among_numbers_is_dropped_with_a_warning(tmp_path):
    lines = [{"Hours": 0.2, "Heart Rate": 70}, {"Hours": 0.4, "Heart Rate": "fast"}]
    with pytest.warns(DataWarning, match="dropped: 1"):
        [(_, series)] = read_stays(
            made_up.write_stay_file(tmp_path / "s.csv", lines), MIMIC
        )
    assert series[0, 50] == 70


def test_blanked_none_in_stay_files(tmp_path):
    motor = "Glascow coma scale motor response"
    lines = [{"Hours": hour, motor: "No response"} for hour in range(12)]
    with pytest.warns(DataWarning, match="never `None`"):
        read_stays(made_up.write_stay_file(tmp_path / "stay.csv", lines), MIMIC)


@pytest.mark.parametrize(
    "line, message",
    [
        ({"Hours": 1e9, "pH": 7}, "line 2, column Hours: the stay is beyond the limit"),
        ({"Hours": "noon", "pH": 7}, "line 2, column Hours: expected a plain number"),
        ({"Hours": 1}, "no usable value"),
    ],
)
def test_bad_stay_file(tmp_path, line, message):
    with refused("stay.csv", message):
        read_stays(made_up.write_stay_file(tmp_path / "stay.csv", [line]), MIMIC)


def test_files_of_the_other_dataset(challenge, simulated):
    with refused("holds neither"):
        read_stays(challenge, MIMIC)
    with refused("1001.txt has no column Hours"):
        read_stays(challenge / "set-a" / "1001.txt", MIMIC)
    with refused("holds no PhysioNet 2012 record"):
        read_stays(simulated, "physionet2012")


def test_unknown_dataset_or_path(tmp_path):
    with refused("Received: 'shapes'"):
        read_stays(tmp_path, "shapes")
    with refused("nowhere does not exist"):
        read_stays(tmp_path / "nowhere", MIMIC)
