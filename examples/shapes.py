"""Groups the pixels of overlapping shapes, with no labels.

python examples/shapes.py
python examples/shapes.py --routing dynamic --iterations 10
"""

import keras_caps_cli
from keras_caps_cli.image_data import load_shapes
from keras_caps_cli.jobs.shapes import settings

with keras_caps_cli.job("shapes") as flags:
    # Imported here, so that --help answers before TensorFlow loads.
    from keras_caps.experiments import train_grouping

    # Load: the images are generated once, and then reused.
    splits = load_shapes(flags.limit)

    # Build and fit: the network learns to redraw each image, one shape a capsule.
    metrics = train_grouping(splits, flags.out, **settings(flags))

    # Report: adjusted mutual information between the found and the true groups.
    print(f"Test AMI: {metrics['test_ami']:.3f}. See {flags.out / 'groups.png'}.")
