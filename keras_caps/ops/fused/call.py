"""The arrays of one call to a kernel, while it is traced."""

from collections.abc import Sequence

from keras_caps.backend.native.ir import Whole
from keras_caps.ops.fused.lanes import Array
from keras_caps.ops.fused.layout import Layout
from keras_caps.ops.fused.rows import Rows
from keras_caps.ops.fused.team import Team


class Call:
    """What both passes have. `passes` sets the attributes that are only named here.

    Attributes:
        pose, activation: The children as `rows` gives them, each flat.
        by_child: The transform's weights, and then any settings with a row a child.
        weight_rows: Their number of rows. Child `i` has the row `i % weight_rows`.
        saved: What the forward pass leaves for the backward pass, `[tile, ...]`.
        held: The votes of a wave's tiles, or of all if `layout.saves_votes`.
        couplings: The result, or in the backward pass its gradient.
        shared: A number for each child of a wave, which its windows exchange.
        evenly: For each child of a wave, one over the number of its windows.
    """

    pose: Array
    activation: Array
    by_child: list[Array]
    settings: Sequence[Array]
    weight_rows: Whole
    coordinates: Array
    saved: Array
    held: Array
    sums: Array
    couplings: Array
    shared: Array
    evenly: Array
    # Only the backward pass has these.
    grads: Array | None = None
    grad_settings: Array
    grad_pose: Array
    grad_activation: Array
    grad_by_child: list[Array]

    def __init__(self, layout: Layout, rows: Rows, effort: Whole) -> None:
        self.layout, self.rows, self.team = layout, rows, Team(effort)
        self.kernels, self.sizes = layout.kernels, layout.sizes
        self.blocks = layout.sweep_blocks()
