"""The benchmark's 17 variables, in its order and spelling."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Variable:
    """One variable, continuous unless it has `categories`.

    Attributes:
        normal: Its value before the first observation.
        items: The ITEMIDs that record it.
        possible: The least and greatest value that the `clean` config keeps.
        categories: The benchmark's one-hot channels, in order, each with the answer
            that it spells.
        kept_as_text: Whether the benchmark compares its values as text.
    """

    name: str
    normal: float | str
    items: tuple[int, ...]
    possible: tuple[float, float] = (0, 0)
    categories: dict[str, str] = dataclasses.field(default_factory=dict, compare=False)
    kept_as_text: bool = False


# fmt: off
CAPILLARY_REFILL = Variable(
    "Capillary refill rate", "0.0", (115, 3348, 8377),
    categories={"0.0": "0.0", "1.0": "1.0"},
)
DIASTOLIC = Variable(
    "Diastolic blood pressure", 59.0,
    (8368, 8440, 8441, 8502, 8503, 8504, 8506, 8507, 8555, 220051, 220180, 224643,
     225310),
    possible=(1, 300),
)
INSPIRED_OXYGEN = Variable(
    "Fraction inspired oxygen", 0.21, (189, 727, 3420, 3422, 223835), possible=(0.2, 1)
)
EYE_OPENING = Variable(
    "Glascow coma scale eye opening", "4 Spontaneously", (184, 220739),
    categories={
        "To Pain": "2 To pain",
        "3 To speech": "3 To speech",
        "1 No Response": "1 None",
        "4 Spontaneously": "4 Spontaneously",
        "None": "1 None",
        "To Speech": "3 To speech",
        "Spontaneously": "4 Spontaneously",
        "2 To pain": "2 To pain",
    },
    kept_as_text=True,
)
MOTOR_RESPONSE = Variable(
    "Glascow coma scale motor response", "6 Obeys Commands", (454, 223901),
    categories={
        "1 No Response": "1 None",
        "3 Abnorm flexion": "3 Abnormal flexion",
        "Abnormal extension": "2 Abnormal extension",
        "No response": "1 None",
        "4 Flex-withdraws": "4 Withdraws",
        "Localizes Pain": "5 Localizes pain",
        "Flex-withdraws": "4 Withdraws",
        "Obeys Commands": "6 Obeys commands",
        "Abnormal Flexion": "3 Abnormal flexion",
        "6 Obeys Commands": "6 Obeys commands",
        "5 Localizes Pain": "5 Localizes pain",
        "2 Abnorm extensn": "2 Abnormal extension",
    },
    kept_as_text=True,
)
COMA_TOTAL = Variable(
    "Glascow coma scale total", "15", (198,),
    categories={
        str(total): str(total)
        for total in (11, 10, 13, 12, 15, 14, 3, 5, 4, 7, 6, 9, 8)
    },
    kept_as_text=True,
)
VERBAL_RESPONSE = Variable(
    "Glascow coma scale verbal response", "5 Oriented", (723, 223900),
    categories={
        "1 No Response": "1 None",
        "No Response": "1 None",
        "Confused": "4 Confused",
        "Inappropriate Words": "3 Inappropriate words",
        "Oriented": "5 Oriented",
        "No Response-ETT": "1 Intubated",
        "5 Oriented": "5 Oriented",
        "Incomprehensible sounds": "2 Incomprehensible sounds",
        "1.0 ET/Trach": "1 Intubated",
        "4 Confused": "4 Confused",
        "2 Incomp sounds": "2 Incomprehensible sounds",
        "3 Inapprop words": "3 Inappropriate words",
    },
    kept_as_text=True,
)
GLUCOSE = Variable(
    "Glucose", 128.0,
    (807, 811, 1529, 3745, 50809, 50931, 51478, 220621, 225664, 226537),
    possible=(1, 3000),
)
HEART_RATE = Variable(
    "Heart Rate", 86.0, (211, 220045), possible=(0, 350), kept_as_text=True
)
HEIGHT = Variable("Height", 170.0, (1394, 226707, 226730), possible=(50, 275))
MEAN_PRESSURE = Variable(
    "Mean blood pressure", 77.0,
    (52, 224, 456, 3312, 3314, 3316, 3320, 3322, 6702, 220052, 220181, 224322, 225312),
    possible=(1, 350), kept_as_text=True,
)
SATURATION = Variable(
    "Oxygen saturation", 98.0, (646, 834, 8498, 50817, 220227, 220277),
    possible=(1, 100),
)
RESPIRATORY_RATE = Variable(
    "Respiratory rate", 19.0,
    (614, 615, 618, 651, 3603, 220210, 224422, 224689, 224690),
    possible=(0, 150), kept_as_text=True,
)
SYSTOLIC = Variable(
    "Systolic blood pressure", 118.0,
    (51, 442, 455, 3313, 3315, 3317, 3321, 3323, 6701, 220050, 220179, 224167, 225309,
     227243),
    possible=(1, 400),
)
TEMPERATURE = Variable(
    "Temperature", 36.6, (676, 677, 678, 679, 3654, 3655, 223761, 223762),
    possible=(14, 47),
)
WEIGHT = Variable(
    "Weight", 81.0, (763, 3580, 3581, 3582, 3693, 224639, 226512, 226531),
    possible=(20, 500),
)
PH = Variable(
    "pH", 7.4,
    (780, 860, 1126, 1673, 3839, 4202, 4753, 50820, 50831, 51094, 51491, 220274,
     223830),
    possible=(6.3, 8.4),
)

VARIABLES = (
    CAPILLARY_REFILL, DIASTOLIC, INSPIRED_OXYGEN, EYE_OPENING, MOTOR_RESPONSE,
    COMA_TOTAL, VERBAL_RESPONSE, GLUCOSE, HEART_RATE, HEIGHT, MEAN_PRESSURE, SATURATION,
    RESPIRATORY_RATE, SYSTOLIC, TEMPERATURE, WEIGHT, PH,
)
# fmt: on
VARIABLE_NAMES = [variable.name for variable in VARIABLES]
VARIABLE_OF_ITEM = {
    item: index for index, variable in enumerate(VARIABLES) for item in variable.items
}

LABEL_NAMES = [
    "Acute and unspecified renal failure",
    "Acute cerebrovascular disease",
    "Acute myocardial infarction",
    "Cardiac dysrhythmias",
    "Chronic kidney disease",
    "Chronic obstructive pulmonary disease and bronchiectasis",
    "Complications of surgical procedures or medical care",
    "Conduction disorders",
    "Congestive heart failure; nonhypertensive",
    "Coronary atherosclerosis and other heart disease",
    "Diabetes mellitus with complications",
    "Diabetes mellitus without complication",
    "Disorders of lipid metabolism",
    "Essential hypertension",
    "Fluid and electrolyte disorders",
    "Gastrointestinal hemorrhage",
    "Hypertension with complications and secondary hypertension",
    "Other liver diseases",
    "Other lower respiratory disease",
    "Other upper respiratory disease",
    "Pleurisy; pneumothorax; pulmonary collapse",
    "Pneumonia (except that caused by tuberculosis or sexually transmitted disease)",
    "Respiratory failure; insufficiency; arrest (adult)",
    "Septicemia (except in labor)",
    "Shock",
]
