import pytest

from keras_caps_cli.jobs.predict import _read_events
from tfds_builders import DataError


def read(tmp_path, times):
    rows = "".join(f"1,{time},hr,80\n" for time in times)
    (tmp_path / "events.csv").write_text(f"id,time,variable,value\n{rows}")
    return _read_events(tmp_path / "events.csv", ["hr"])


def test_a_spreadsheets_day_numbers_are_not_taken_for_hours(tmp_path):
    with pytest.raises(DataError, match="line 2, column time: .*day numbers"):
        read(tmp_path, [45321.25, 45321.5])
    assert list(read(tmp_path, [0.5, 45321.5]).time) == [0.5, 45321.5]
