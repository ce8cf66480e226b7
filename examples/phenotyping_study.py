"""Tests the claims of the spectral capsule paper, and writes an HTML report.

python examples/phenotyping_study.py --dataset physionet2012
python examples/phenotyping_study.py --data MIMIC_FOLDER

It takes the flags of `keras-caps phenotyping-study`.
"""

import keras_caps_cli

with keras_caps_cli.job("phenotyping_study") as flags:
    # These are imported here so that --help answers before TensorFlow loads.
    import pandas as pd

    from keras_caps.experiments import study_phenotyping

    # Load the data. Raw files become hourly series and labels, which are built once.
    cohort = keras_caps_cli.load_cohort(flags)

    # Build, fit and evaluate every model with every seed. Finished runs are reused.
    report = study_phenotyping(cohort, flags.out, **keras_caps_cli.settings(flags))

    # Each claim has a verdict, and the evidence for it.
    for row in pd.read_csv(report.with_name("verdicts.csv")).itertuples():
        print(f"{row.claim}: {row.verdict}\n    {row.evidence}")
    if cohort.simulated:
        print("The stays are simulated: this says nothing about real patients.")
    print(f"The report is {report}.")
