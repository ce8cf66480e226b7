"""Fitted gradient-boosted trees as a Keras layer, so that they save like a network."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np
from keras import ops


class Tree(NamedTuple):
    """A tree's nodes, with the root first. A leaf has itself as both of its children.

    Attributes:
        features: The feature that each node tests.
        thresholds: A stay goes to the second child if that feature is above this.
        children: `[nodes, 2]`.
        values: What each leaf adds to the logit.
        depth: The most tests between the root and a leaf.
    """

    features: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray
    values: np.ndarray
    depth: int


@keras.saving.register_keras_serializable("keras_caps")
class BoostedTrees(keras.layers.Layer):
    """Scores the summaries of a `SeriesEncoding` with a sum of trees for each label.

    Make one with `of_trees`. Training does not change it.

    Shapes: `[batch, summaries]` to `[batch, labels]`, from 0 to 1.
    """

    def __init__(
        self, labels: int, trees: int, nodes: int, depth: int, **kwargs: Any
    ) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs)
        self.labels, self.trees, self.nodes, self.depth = labels, trees, nodes, depth

        # Indices are stored as floats, which are exact up to 2**24, because
        # TensorFlow cannot keep an int32 variable on a GPU.
        def table(name: str, *shape: int) -> Any:
            return self.add_weight(
                name=name, shape=shape, initializer="zeros", trainable=False
            )

        self.features = table("features", nodes)
        self.thresholds = table("thresholds", nodes)
        self.children = table("children", 2 * nodes)
        self.values = table("values", nodes)
        self.roots = table("roots", trees)
        self.tree_labels = table("tree_labels", trees)
        self.built = True

    @classmethod
    def of_trees(cls, by_label: Sequence[Sequence[Tree]]) -> Self:
        trees = [tree for of_label in by_label for tree in of_label]
        *roots, nodes = np.cumsum([0, *(len(tree.values) for tree in trees)]).tolist()
        children = [t.children + root for t, root in zip(trees, roots, strict=True)]
        layer = cls(len(by_label), len(trees), nodes, max(t.depth for t in trees))
        tables = (
            np.concatenate([tree.features for tree in trees]),
            np.concatenate([tree.thresholds for tree in trees]),
            np.concatenate(children).ravel(),
            np.concatenate([tree.values for tree in trees]),
            np.array(roots),
            np.repeat(range(len(by_label)), list(map(len, by_label))),
        )
        layer.set_weights([table.astype("float32") for table in tables])
        return layer

    def call(self, summaries: Any) -> Any:
        features, children, roots, tree_labels = (
            ops.cast(table, "int32")
            for table in (self.features, self.children, self.roots, self.tree_labels)
        )
        inputs = without_ramps(summaries)
        # Indexing the flattened batch is much faster than `take_along_axis`.
        stay = ops.cumsum(ops.ones_like(inputs[:, :1], "int32"), axis=0) - 1
        flat, start = ops.reshape(inputs, (-1,)), stay * inputs.shape[1]
        node = 0 * stay + roots  # [batch, trees]
        for _ in range(self.depth):
            tested = ops.take(flat, start + ops.take(features, node, 0), 0)
            is_above = tested > ops.take(self.thresholds, node, 0)
            node = ops.take(children, 2 * node + ops.cast(is_above, "int32"), 0)
        leaves = ops.take(self.values, node, 0)
        return ops.sigmoid(ops.matmul(leaves, ops.one_hot(tree_labels, self.labels)))

    def compute_output_shape(self, shape: Any) -> tuple[Any, ...]:
        return (shape[0], self.labels)

    def get_config(self) -> dict[str, Any]:
        sizes = "labels", "trees", "nodes", "depth"
        return super().get_config() | {name: getattr(self, name) for name in sizes}


def without_ramps(summaries: Any) -> Any:
    """The standardised summaries, which a `SeriesEncoding` gives as four ramps each."""
    count = summaries.shape[1] // 4
    return summaries[:, :count] - summaries[:, 2 * count : 3 * count]
