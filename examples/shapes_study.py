"""Makes Wang and Liu's table on the shapes, and studies the temperature.

python examples/shapes_study.py --parts table
python examples/shapes_study.py --parts temperature --epochs 2
"""

import keras_caps_cli
from keras_caps_cli.jobs.shapes_study import run

with keras_caps_cli.job("shapes_study") as flags:
    # A series of runs like that of examples/shapes.py, each in a folder of its own.
    run(flags)
