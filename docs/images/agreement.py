"""Draws agreement.png, in the current folder, from a real routing of made-up votes."""

import keras
import numpy as np
from matplotlib.figure import Figure

import keras_caps

PARTS = ["eye", "nose", "mouth", "sail"]
VOTES = {
    "face": [[0.85, 0.95], [1.05, 0.75], [1.2, 0.4], [-0.9, -0.5]],
    "boat": [[-0.9, 0.6], [0.2, -1.1], [0.75, 0.55], [-0.6, -0.75]],
}

votes = np.float32([[*VOTES.values()]])
results = keras_caps.ops.dynamic_routing(votes, return_couplings=True)
pose, activation, couplings = (keras.ops.convert_to_numpy(x)[0] for x in results)

figure = Figure(figsize=(8, 3.5), layout="constrained")
for j, (axes, whole) in enumerate(zip(figure.subplots(1, 2), VOTES, strict=True)):
    for part, vote, share in zip(PARTS, votes[0, j], couplings[j], strict=True):
        arrow = {"arrowstyle": "-|>", "color": "tab:blue", "lw": 0.3 + 2.5 * share}
        axes.annotate("", vote, (0, 0), arrowprops=arrow)
        side = "left" if vote[0] > 0 else "right"
        axes.text(*1.04 * vote, f"{part} {share:.2f}", ha=side, va="center")
    arrow = {"arrowstyle": "-|>", "color": "tab:orange", "lw": 4}
    axes.annotate("", pose[j] * activation[j], (0, 0), arrowprops=arrow)
    axes.set(xlim=(-1.7, 2.1), ylim=(-1.4, 1.4), xticks=[], yticks=[], aspect="equal")
    axes.set_title(f"Votes for a {whole}: activation {activation[j]:.2f}")
figure.savefig("agreement.png", dpi=110, bbox_inches="tight")
