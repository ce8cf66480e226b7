"""What differs between MIMIC-III and MIMIC-IV, as their benchmarks read them."""

import dataclasses
from collections.abc import Callable, Mapping

Columns = Mapping[str, tuple[str, ...]]

# OUTPUTEVENTS holds none of the benchmark's items, so it is not read.
EVENT_TABLES = ("CHARTEVENTS", "LABEVENTS")
DIAGNOSIS_TABLES = ("DIAGNOSES_ICD", "D_ICD_DIAGNOSES")


@dataclasses.dataclass(frozen=True, eq=False)
class Database:
    """One database. The engine names tables and columns in upper case.

    Attributes:
        prefix: How the names of its datasets start.
        spell: Gives a table's or a column's name as the database writes it.
        modules: The subfolders that its tables may be in.
        columns: The tables, each with the columns that the benchmark reads. A rule
            that needs another column does not apply.
        clean_columns: The further columns that the `clean` config reads.
        stay_id: The column that names an ICU stay.
        icd_code: The column of diagnosis codes.
        listed: The columns that only this database's list files have.
        signs: For some tables, a column that only this database has.
        simulation_mark: The column of ICUSTAYS that says if a stay is simulated.
        test_list: The resource file that flags the test patients.
        validation_list: The one that flags the validation patients.
        definitions: The one that maps diagnosis groups to their codes.
        default_config: The config that is built unless another is named.
    """

    name: str
    prefix: str
    access: str
    homepage: str
    citation: str
    spell: Callable[[str], str]
    modules: tuple[str, ...]
    columns: Columns
    clean_columns: Columns
    stay_id: str
    icd_code: str
    listed: tuple[str, ...]
    signs: Mapping[str, str]
    simulation_mark: str
    test_list: str
    validation_list: str
    definitions: str
    default_config: str


_ADMISSION = ("SUBJECT_ID", "HADM_ID")
_EVENT = (*_ADMISSION, "ITEMID", "CHARTTIME", "VALUE")
_UNITS = ("FIRST_CAREUNIT", "LAST_CAREUNIT")
_TIMES = ("INTIME", "OUTTIME", "LOS")
_BENCHMARK_CITATION = """\
@article{harutyunyan2019multitask,
  title={Multitask learning and benchmarking with clinical time series data},
  author={Harutyunyan, H. and Khachatrian, H. and Kale, D. C. and Ver Steeg, G. and
          Galstyan, A.},
  journal={Scientific Data},
  volume={6},
  pages={96},
  year={2019}
}
"""
_MEDFUSE_CITATION = """\
@inproceedings{hayat2022medfuse,
  title={MedFuse: Multi-modal fusion with clinical time-series data and chest X-ray
         images},
  author={Hayat, N. and Geras, K. J. and Shamout, F. E.},
  booktitle={Machine Learning for Healthcare},
  series={PMLR},
  volume={182},
  pages={479--503},
  year={2022}
}
"""

MIMIC3 = Database(
    name="MIMIC-III",
    prefix="mimic3",
    access="https://physionet.org/content/mimiciii/",
    homepage="https://github.com/YerevaNN/mimic3-benchmarks",
    citation=_BENCHMARK_CITATION,
    spell=str.upper,
    modules=(),
    columns={
        "PATIENTS": ("SUBJECT_ID", "DOB"),
        "ADMISSIONS": _ADMISSION,
        "ICUSTAYS": (
            *(*_ADMISSION, "ICUSTAY_ID", *_UNITS),
            *("FIRST_WARDID", "LAST_WARDID", *_TIMES),
        ),
        "DIAGNOSES_ICD": (*_ADMISSION, "ICD9_CODE"),
        "D_ICD_DIAGNOSES": ("ICD9_CODE",),
        "CHARTEVENTS": (*_EVENT, "VALUEUOM", "ICUSTAY_ID"),
        "LABEVENTS": (*_EVENT, "VALUEUOM"),
    },
    clean_columns={},
    stay_id="ICUSTAY_ID",
    icd_code="ICD9_CODE",
    listed=(),
    signs={
        "patients": "DOB",
        "icustays": "ICUSTAY_ID",
        "chartevents": "ICUSTAY_ID",
        "diagnoses_icd": "ICD9_CODE",
    },
    simulation_mark="DBSOURCE",
    test_list="testset.csv",
    validation_list="valset.csv",
    definitions="hcup_ccs_2015_definitions.yaml",
    default_config="benchmark",
)
MIMIC4 = Database(
    name="MIMIC-IV",
    prefix="mimic4",
    access="https://physionet.org/content/mimiciv/",
    homepage="https://github.com/nyuad-cai/MedFuse",
    citation=_BENCHMARK_CITATION + _MEDFUSE_CITATION,
    spell=str.lower,
    modules=("hosp", "icu", "core"),
    columns={
        "PATIENTS": ("SUBJECT_ID", "ANCHOR_AGE"),
        "ADMISSIONS": _ADMISSION,
        "ICUSTAYS": (*_ADMISSION, "STAY_ID", *_UNITS, *_TIMES),
        "DIAGNOSES_ICD": (*_ADMISSION, "ICD_CODE"),
        "D_ICD_DIAGNOSES": ("ICD_CODE",),
        # Its benchmark looks for units in the wrong column, and so finds none.
        "CHARTEVENTS": (*_EVENT, "STAY_ID"),
        "LABEVENTS": _EVENT,
    },
    clean_columns={
        "DIAGNOSES_ICD": ("ICD_VERSION",),
        **dict.fromkeys(EVENT_TABLES, ("VALUENUM", "VALUEUOM")),
    },
    stay_id="STAY_ID",
    icd_code="ICD_CODE",
    listed=("stay_id",),
    signs={
        "patients": "anchor_age",
        "icustays": "stay_id",
        "chartevents": "stay_id",
        "diagnoses_icd": "icd_version",
    },
    simulation_mark="FIRST_CAREUNIT",
    test_list="testset_iv.csv",
    validation_list="valset_iv.csv",
    definitions="icd_9_10_definitions_2.yaml",
    # Its benchmark misses most ICD-10 codes, and drops laboratory glucose.
    default_config="clean",
)
DATABASES = (MIMIC3, MIMIC4)
