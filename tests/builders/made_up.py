"""Small made-up sources, with rows that a test spells out."""

import datetime

import numpy as np
import pandas as pd
import yaml

import tfds_builders
from tests.builders.helpers import examples
from tfds_builders import read_stays
from tfds_builders.icu.channels import Channels
from tfds_builders.icu.variables import LABEL_NAMES, VARIABLE_NAMES

START = datetime.datetime(2150, 3, 14, 8, 0, 0)
HEART_RATE = 211
# Label 0 has the code 0100, label 1 has 0101, and so on.
CODES = [f"0{100 + label}" for label in range(25)]
UNLISTED_CODE = "5185"


def _time(hours):
    return str(START + datetime.timedelta(seconds=round(hours * 3600)))


class Database:
    """MIMIC-III tables. Subjects 1, 2 and 3 fill train, validation and test."""

    prefix = "mimic3"

    def __init__(self, folder, task="phenotyping"):
        self.folder, self.name = folder, f"{self.prefix}_{task}"
        self.patients, self.stays, self.events, self.diagnoses = {}, [], [], []
        # Further columns of PATIENTS by subject, and of ADMISSIONS by admission.
        self.of_patient, self.of_admission = {}, {}
        hours = 72 if task == "mortality" else 4
        for subject in (1, 2, 3):
            self.chart(self.stay(subject, hours=hours), 0.5, HEART_RATE, "70")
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
        self.of_patient.setdefault(subject, {"ANCHOR_AGE": int(age), "DOD": ""})
        self.of_admission[stay["HADM_ID"]] = {
            "ADMITTIME": _time(start - 2),
            "DISCHTIME": _time(start + hours + 24),
            "DEATHTIME": "",
            "HOSPITAL_EXPIRE_FLAG": 0,
        }
        self.diagnoses += [(subject, stay["HADM_ID"], code) for code in codes]
        return stay

    def chart(self, stay, hours, item, value, unit="", **columns):
        ids = {key: stay[key] for key in ("SUBJECT_ID", "HADM_ID", "ICUSTAY_ID")}
        cells = {"ITEMID": item, "CHARTTIME": _time(hours), "VALUE": value}
        self.events.append({**ids, **cells, "VALUEUOM": unit, **columns})

    def death(self, stay, hours=None, *, flag, dod=""):
        """Records a death `hours` after START, or only its date."""
        self.of_patient[stay["SUBJECT_ID"]]["DOD"] = dod
        self.of_admission[stay["HADM_ID"]].update(
            DEATHTIME="" if hours is None else _time(hours), HOSPITAL_EXPIRE_FLAG=flag
        )

    def tables(self):
        ids = ["SUBJECT_ID", "HADM_ID"]
        patients = pd.DataFrame(self.patients.items(), columns=[ids[0], "DOB"])
        admissions = pd.DataFrame(self.stays)[ids].drop_duplicates()
        return {
            "PATIENTS": patients.join(pd.DataFrame(self.of_patient).T, on=ids[0]),
            "ADMISSIONS": admissions.join(pd.DataFrame(self.of_admission).T, on=ids[1]),
            "ICUSTAYS": pd.DataFrame(self.stays),
            "DIAGNOSES_ICD": pd.DataFrame(self.diagnoses, columns=[*ids, "ICD9_CODE"]),
            "D_ICD_DIAGNOSES": pd.DataFrame({"ICD9_CODE": [*CODES, "V100"]}),
            "CHARTEVENTS": pd.DataFrame(self.events),
            "LABEVENTS": pd.DataFrame(self.labs).drop(columns="ICUSTAY_ID"),
        }

    def groups(self):
        groups = {
            name: {"use_in_benchmark": True, "codes": [code]}
            for name, code in zip(LABEL_NAMES, CODES, strict=True)
        }
        groups["Shock"]["codes"].append(UNLISTED_CODE)
        groups["Other"] = {"use_in_benchmark": False, "codes": ["V100"]}
        return groups

    def write(self):
        self.folder.mkdir(exist_ok=True)
        tables, groups = self.tables(), self.groups()
        del tables["PATIENTS"]["ANCHOR_AGE"]
        for name, table in tables.items():
            table.to_csv(self.folder / f"{name}.csv", index=False)
        (self.folder / "hcup_ccs_2015_definitions.yaml").write_text(yaml.dump(groups))
        (self.folder / "testset.csv").write_text("1,0\n2,0\n3,1\n")
        (self.folder / "valset.csv").write_text("1,0\n2,1\n3,1\n")
        return self.folder

    def build(self, config="benchmark"):
        builder = getattr(tfds_builders, self.name).prepare(self.write(), config=config)
        return examples(builder), builder.info.metadata["account"]

    def series(self, subject, episode=1, config="benchmark"):
        """Gives one stay as a frame with the channels' names."""
        stays = dict(read_stays(self.write(), f"{self.name}/{config}"))
        series = stays[f"{subject}_episode{episode}_timeseries.csv"]
        return pd.DataFrame(series, columns=Channels(config == "clean").names)


class Database4(Database):
    """The same in MIMIC-IV's form. A code is ICD-9, or a pair of it and its version."""

    prefix = "mimic4"

    def stay(self, subject, start=0, hours=4, *args, **columns):
        columns.setdefault("LOS", hours / 24)
        return super().stay(subject, start, hours, *args, **columns)

    def chart(self, stay, hours, item, value, unit="", **columns):
        super().chart(stay, hours, item, value, unit, **{"VALUENUM": "", **columns})

    def write(self):
        tables, groups = self.tables(), self.groups()
        diagnoses = tables["DIAGNOSES_ICD"]
        pairs = [c if isinstance(c, tuple) else (c, 9) for c in diagnoses.ICD9_CODE]
        diagnoses["ICD9_CODE"], diagnoses["ICD_VERSION"] = zip(*pairs, strict=True)
        tables["D_ICD_DIAGNOSES"] = pd.DataFrame(
            {"ICD_CODE": [*CODES, "V100", "V420", "R579", "R571"]}
        )
        renamed = {"ICUSTAY_ID": "STAY_ID", "ICD9_CODE": "ICD_CODE"}
        for name, table in tables.items():
            table = table.drop(
                columns=["DOB", "FIRST_WARDID", "LAST_WARDID"], errors="ignore"
            )
            module = "icu" if name in ("ICUSTAYS", "CHARTEVENTS") else "hosp"
            (self.folder / module).mkdir(parents=True, exist_ok=True)
            table.rename(columns=renamed).rename(columns=str.lower).to_csv(
                self.folder / module / f"{name.lower()}.csv", index=False
            )
        # As in the real files: V420 is ICD-9 here, and R571 is only in the full list.
        groups[LABEL_NAMES[4]]["codes"].append("V420")
        groups["Shock"]["codes"].append("R579")
        for number, group in enumerate(groups.values(), start=1):
            group["id"] = number
        full = "".join(f"A{number},{number}\n" for number in range(1, 26))
        for name, text in {
            "icd_9_10_definitions_2.yaml": yaml.dump(groups),
            "ccs_icd10cm_2019_labels.csv": f"icd10_code,ccs_id\n{full}R571,25\n",
            "testset_iv.csv": "1,0\n2,0\n3,1\n",
            "valset_iv.csv": "1,0\n2,1\n3,1\n",
        }.items():
            (self.folder / name).write_text(text)
        return self.folder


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
