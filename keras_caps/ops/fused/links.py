"""Which children feed which parents, as tables that a kernel walks.

A group is the parents of one window, and a slot is a child's place in that window. A
dense layer has one group. A bundle is a run of children at one position, and it has a
link to each group that it feeds.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from keras_caps.ops.fused.blocks import even_size
from keras_caps.ops.geometry import Window


class Links(NamedTuple):
    bundles: np.ndarray  # rows of: first child, children, first link, links
    links: np.ndarray  # rows of: group, first slot
    groups: int
    slots: int

    def sources(self) -> np.ndarray:
        """The child in each slot of each group, flat."""
        sources = np.empty((self.groups, self.slots), np.int64)
        for child, count, first, links in self.bundles:
            for group, slot in self.links[first : first + links]:
                sources[group, slot : slot + count] = range(child, child + count)
        return sources.ravel()


def most_links(window: Window | None) -> int:
    if window is None:
        return 1
    axes = zip(window.kernel_size, window.strides, window.dilation_rate, strict=True)
    return math.prod(math.ceil(k * math.gcd(s, d) / s) for k, s, d in axes)


@functools.lru_cache(maxsize=256)
def links_of(window: Window | None, grid: tuple, types: int, most: int) -> Links:
    """For bundles of up to `most` children. `grid` includes the window's margins."""
    feeds: list[list[tuple[int, int]]] = [[(0, 0)]]
    groups = offsets = 1
    if window:
        places = np.arange(math.prod(grid)).reshape(grid)
        reaches = [window.reach(axis) + 1 for axis in range(window.rank)]
        steps = [
            slice(None, None, step) for step in window.strides + window.dilation_rate
        ]
        seen = np.lib.stride_tricks.sliding_window_view(places, reaches)[tuple(steps)]
        offsets = math.prod(window.kernel_size)
        groups, feeds = seen.size // offsets, [[] for _ in places.flat]
        for number, place in enumerate(seen.flat):
            feeds[place].append(divmod(number, offsets))

    size = even_size(types, most) if types else 1
    bundles: list[tuple] = []
    links: list[tuple] = []
    for (place, fed), at in itertools.product(enumerate(feeds), range(0, types, size)):
        bundles.append(
            (place * types + at, min(size, types - at), len(links), len(fed))
        )
        links += [(group, offset * types + at) for group, offset in fed]
    return Links(
        np.array(bundles, np.int64), np.array(links, np.int64), groups, offsets * types
    )
