"""Small made-up sources, with rows that a test spells out."""

import datetime

import numpy as np
import pandas as pd
import yaml

from tests.builders.helpers import examples
from tfds_builders import read_stays
from tfds_builders.mimic3_phenotyping import prepare
from tfds_builders.mimic3_phenotyping.channels import Channels
from tfds_builders.mimic3_phenotyping.variables import LABEL_NAMES, VARIABLE_NAMES

START = datetime.datetime(2150, 3, 14, 8, 0, 0)
HEART_RATE = 211
# Label 0 has the code 0100, label 1 has 0101, and so on.
CODES = [f"0{100 + label}" for label in range(25)]
UNLISTED_CODE = "5185"


def _time(hours):
    return str(START + datetime.timedelta(seconds=round(hours * 3600)))


class Database:
    """MIMIC-III tables. Subjects 1, 2 and 3 fill train, validation and test."""

    def __init__(self, folder):
        self.folder = folder
        self.patients, self.stays, self.events, self.diagnoses = {}, [], [], []
        for subject in (1, 2, 3):
            self.chart(self.stay(subject), 0.5, HEART_RATE, "70")
        self.labs = [{**self.events[0], "ITEMID": 50931, "VALUE": "100"}]

    def stay(self, subject, start=0, hours=4, age=50, codes=(CODES[0],), **columns):
        number = len(self.stays) + 1
        self.patients.setdefault(subject, _time(start - age * 365 * 24))
        stay = {
            "SUBJECT_ID": subject,
            "HADM_ID": 100 + number,
            "ICUSTAY_ID": 200 + number,
            "FIRST_CAREUNIT": "MICU",
            "LAST_CAREUNIT": "MICU",
            "FIRST_WARDID": 5,
            "LAST_WARDID": 5,
            "INTIME": _time(start),
            "OUTTIME": _time(start + hours),
            "LOS": round(hours / 24, 4),
            **columns,
        }
        self.stays.append(stay)
        self.diagnoses += [(subject, stay["HADM_ID"], code) for code in codes]
        return stay

    def chart(self, stay, hours, item, value, unit="", **columns):
        ids = {key: stay[key] for key in ("SUBJECT_ID", "HADM_ID", "ICUSTAY_ID")}
        cells = {"ITEMID": item, "CHARTTIME": _time(hours), "VALUE": value}
        self.events.append({**ids, **cells, "VALUEUOM": unit, **columns})

    def write(self):
        self.folder.mkdir(exist_ok=True)
        ids = ["SUBJECT_ID", "HADM_ID"]
        tables = {
            "PATIENTS": pd.DataFrame(self.patients.items(), columns=[ids[0], "DOB"]),
            "ADMISSIONS": pd.DataFrame(self.stays)[ids].drop_duplicates(),
            "ICUSTAYS": pd.DataFrame(self.stays),
            "DIAGNOSES_ICD": pd.DataFrame(self.diagnoses, columns=[*ids, "ICD9_CODE"]),
            "D_ICD_DIAGNOSES": pd.DataFrame({"ICD9_CODE": [*CODES, "V100"]}),
            "CHARTEVENTS": pd.DataFrame(self.events),
            "LABEVENTS": pd.DataFrame(self.labs).drop(columns="ICUSTAY_ID"),
        }
        for name, table in tables.items():
            table.to_csv(self.folder / f"{name}.csv", index=False)
        groups = {
            name: {"use_in_benchmark": True, "codes": [code]}
            for name, code in zip(LABEL_NAMES, CODES, strict=True)
        }
        groups["Shock"]["codes"].append(UNLISTED_CODE)
        groups["Other"] = {"use_in_benchmark": False, "codes": ["V100"]}
        (self.folder / "hcup_ccs_2015_definitions.yaml").write_text(yaml.dump(groups))
        (self.folder / "testset.csv").write_text("1,0\n2,0\n3,1\n")
        (self.folder / "valset.csv").write_text("1,0\n2,1\n3,1\n")
        return self.folder

    def build(self, config="benchmark"):
        builder = prepare(self.write(), config=config)
        return examples(builder), builder.info.metadata["account"]

    def series(self, subject, episode=1, config="benchmark"):
        """Gives one stay as a frame with the channels' names."""
        stays = dict(read_stays(self.write(), f"mimic3_phenotyping/{config}"))
        series = stays[f"{subject}_episode{episode}_timeseries.csv"]
        return pd.DataFrame(series, columns=Channels(config == "clean").names)


def write_stay_file(path, lines):
    """`lines` are dicts of Hours and variables."""
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = ["Hours", *VARIABLE_NAMES]
    pd.DataFrame(lines, columns=columns, dtype=object).to_csv(path, index=False)
    return path


def write_benchmark_folder(folder):
    """Subjects 1 and 2 are train, 3 validation and 4 test."""
    listed = []
    for subject in (1, 2, 3, 4):
        name = f"{subject}_episode1_timeseries.csv"
        lines = [
            {"Hours": 0.25, "Heart Rate": 80 + subject, "Capillary refill rate": "1.0"},
            {"Hours": 1.5, "Glascow coma scale total": 9, "Temperature": 37.25},
            {"Hours": 1.75, "Glascow coma scale eye opening": "None", "pH": 7.3125},
        ]
        write_stay_file(folder / ("test" if subject == 4 else "train") / name, lines)
        listed.append([name, 4.5, *(int(k == subject) for k in range(25))])
    table = pd.DataFrame(listed, columns=["stay", "period_length", *LABEL_NAMES])
    for name, rows in {
        "train/listfile": [0, 1, 2],
        "test/listfile": [3],
        "train_listfile": [0, 1],
        "val_listfile": [2],
        "test_listfile": [3],
    }.items():
        table.loc[rows].to_csv(folder / f"{name}.csv", index=False)
    return folder


def write_record(path, record_id, lines, icu_type=3, **descriptors):
    static = {"Age": 60, "Gender": 1, "Height": -1, "Weight": 70, **descriptors}
    static = {"RecordID": record_id, "ICUType": icu_type, **static}
    head = [f"00:00,{name},{value}" for name, value in static.items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(["Time,Parameter,Value", *head, *lines]) + "\n")
    return path


def write_challenge(folder):
    """Thirty stays from 1000 on: 1000 is empty, and 1001 has no length of stay."""
    random = np.random.default_rng(0)
    for index, name in enumerate("abc"):
        outcomes = ["RecordID,SAPS-I,SOFA,Length_of_stay,Survival,In-hospital_death"]
        for stay in range(1000 + 10 * index, 1010 + 10 * index):
            lines = [
                f"{hour:02}:{random.integers(60):02},{variable},{random.normal(mean):.2f}"
                for hour in range(0, 48, 7)
                for variable, mean in (("HR", 80), ("HR", 90), ("Temp", 37))
            ]
            path = folder / f"set-{name}" / f"{stay}.txt"
            write_record(path, stay, [] if stay == 1000 else lines, 1 + stay % 4)
            days = -1 if stay == 1001 else 2 + stay % 5
            outcomes.append(f"{stay},10,5,{days},-1,{int(stay % 3 == 0)}")
        (folder / f"Outcomes-{name}.txt").write_text("\n".join(outcomes) + "\n")
    return folder
