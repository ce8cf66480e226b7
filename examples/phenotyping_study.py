"""Tests the claims of the spectral capsule paper, and writes an HTML report.

python examples/phenotyping_study.py --dataset physionet2012
python examples/phenotyping_study.py --data MIMIC_FOLDER
"""

import keras_caps_cli
from keras_caps_cli.cohorts import load_cohort
from keras_caps_cli.jobs.phenotyping_study import print_verdicts, settings

with keras_caps_cli.job("phenotyping_study") as flags:
    # Imported here, so that --help answers before TensorFlow loads.
    from keras_caps.experiments import study_phenotyping

    # Load: raw files become hourly series and labels, built once and then reused.
    cohort = load_cohort(flags)

    # Build and fit every model for every seed. Finished runs are not repeated.
    report = study_phenotyping(cohort, flags.out, **settings(flags))

    # Report: a verdict on each claim, with the evidence for it.
    print_verdicts(report, simulated=cohort.simulated)
