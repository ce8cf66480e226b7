import pytest

from keras_caps_cli.main import main


def test_prints_the_account_once_whether_built_or_reused(database, capsys):
    folder = database.write()
    for _ in range(2):
        main(["prepare", "--data", str(folder), "--config", "clean"])
        out = capsys.readouterr().out
        assert out.count("removed: under 18") == 1
        assert "The dataset is in" in out and "mimic3_phenotyping/clean/" in out


def test_bad_input_ends_with_a_message(database):
    (database.write() / "ICUSTAYS.csv").unlink()
    with pytest.raises(SystemExit, match="error: .* has no table ICUSTAYS"):
        main(["prepare", "--data", str(database.folder)])


def test_shapes_takes_no_data(tmp_path):
    with pytest.raises(SystemExit, match="takes no --data"):
        main(["prepare", "--dataset", "shapes", "--data", str(tmp_path)])
