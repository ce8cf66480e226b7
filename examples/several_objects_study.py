"""Compares the routings with plain heads on scenes of several objects.

python examples/several_objects_study.py --data /usr/share/datasets/fashion-mnist
python examples/several_objects_study.py --heads spectral vote --seeds 1 --epochs 2
"""

import keras_caps_cli
from keras_caps_cli.jobs.several_objects_study import run

with keras_caps_cli.job("several_objects_study") as flags:
    run(flags)
