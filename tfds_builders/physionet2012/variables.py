"""The variables, channels and labels of the PhysioNet 2012 dataset."""

from typing import Any, NamedTuple


class Variable(NamedTuple):
    """`typical` stands in before the first observation; `low` to `high` is possible."""

    name: str
    typical: float
    low: float
    high: float


# The bounds are wide: they remove placeholders (-1, a pressure of 0) and slips of the
# decimal point, not extreme illness.
VARIABLES = (
    Variable("Albumin", 2.9, 0.1, 10),
    Variable("ALP", 82, 1, 20_000),
    Variable("ALT", 42, 1, 50_000),
    Variable("AST", 62, 1, 50_000),
    Variable("Bilirubin", 0.9, 0, 100),
    Variable("BUN", 20, 0, 400),
    Variable("Cholesterol", 153, 1, 2_000),
    Variable("Creatinine", 1, 0.05, 50),
    Variable("DiasABP", 58, 1, 300),
    Variable("FiO2", 0.21, 0.2, 1),
    Variable("GCS", 13, 3, 15),
    Variable("Glucose", 127, 1, 3_000),
    Variable("HCO3", 23, 1, 80),
    Variable("HCT", 30.2, 1, 85),
    Variable("HR", 86, 1, 350),
    Variable("K", 4.1, 0.5, 15),
    Variable("Lactate", 2.1, 0, 50),
    Variable("MAP", 77, 1, 350),
    Variable("MechVent", 0, 0, 1),
    Variable("Mg", 2, 0.1, 25),
    Variable("Na", 139, 80, 220),
    Variable("NIDiasABP", 57, 1, 300),
    Variable("NIMAP", 75, 1, 350),
    Variable("NISysABP", 117, 1, 400),
    Variable("PaCO2", 39, 1, 250),
    Variable("PaO2", 122, 1, 800),
    Variable("pH", 7.38, 6.3, 8.4),
    Variable("Platelets", 172, 1, 3_000),
    Variable("RespRate", 19, 1, 150),
    Variable("SaO2", 97, 1, 100),
    Variable("SysABP", 116, 1, 400),
    Variable("Temp", 37.1, 14, 47),
    Variable("TroponinI", 3.3, 0, 1_000),
    Variable("TroponinT", 0.18, 0, 200),
    Variable("Urine", 70, 0, 20_000),
    Variable("WBC", 11.5, 0, 1_000),
    Variable("Weight", 80, 20, 500),
)
AGE = Variable("Age", 67, 0, 120)
GENDER = Variable("Gender", -1, 0, 1)
HEIGHT = Variable("Height", 170, 100, 250)
ICU_TYPE = Variable("ICUType", -1, 1, 4)

STEPS = 48
VARIABLE_NAMES = [variable.name for variable in VARIABLES]
# ICUType is left out, since it fixes two of the labels.
CHANNEL_NAMES = [
    *VARIABLE_NAMES,
    *(f"mask->{name}" for name in VARIABLE_NAMES),
    *("Age", "Gender", "Height", "Admission weight"),
    *("mask->Height", "mask->Admission weight"),
]
MASKS = slice(len(VARIABLES), 2 * len(VARIABLES))
LABEL_NAMES = [
    "In-hospital death",
    "Stay under 3 days",
    "Cardiac condition",
    "Recovering from surgery",
]


def channel_metadata() -> dict[str, Any]:
    index = CHANNEL_NAMES.index
    return {
        "channel_names": CHANNEL_NAMES,
        "label_names": LABEL_NAMES,
        "continuous": {
            name: [index(name), index(f"mask->{name}")]
            for name in VARIABLE_NAMES
            if name != "MechVent"
        },
        "mask_channels": [
            index(name) for name in CHANNEL_NAMES if name.startswith("mask->")
        ],
        "demographics": {"age": index("Age"), "sex": index("Gender")},
    }
