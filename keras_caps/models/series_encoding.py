"""Turns a window of raw measurements into what the phenotyping networks read."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_caps.models.pooled_quantiles import SMALLEST_GROUP, pooled_quantiles
from keras_caps.models.summaries import SUMMARIES, signed_root, summarize

# A channel's quantiles at these normal scores are the knots of its scale.
_SCORES = np.linspace(-3, 3, 19)
# An observation's recency falls to 1/e in this many steps.
_FADING_STEPS = 12
# Added to a summary's standard deviation, so that a rare one is not blown up.
_SPREAD_FLOOR = 0.2
_STAYS_FOR_MOMENTS = 2048


@keras.saving.register_keras_serializable("keras_caps")
class SeriesEncoding(keras.layers.Layer):
    """Normalises a window, and adds the time since each observation and summaries.

    Each channel is mapped through its training quantiles to normal scores from -3
    to 3, so units and wild values do not matter. Channels that hold only 0 and 1
    stay as they are. A variable that is 0 and has not been observed yet becomes
    its median. Call `adapt` on training windows first.

    Args:
        channels: The number of channels.
        measured: A `(value channel, mask channel)` pair for each continuous
            variable. A mask is 1 at the steps where its variable was measured.
        mask_channels: Further masks, such as those of categorical variables.

    Shapes: `[batch, steps, channels]` to a pair. The first is `[batch, steps,
    channels + masks + 1]`: the channels, each mask's recency, and 1 on real rows.
    The second is `[batch, features]`: seven summaries of each measured variable,
    and the mean and last value of everything else. Each summary is standardised
    and given as four ramps (above 0 and 1, below 0 and -1), since risk tends to
    rise at both ends of a clinical scale.
    """

    def __init__(
        self,
        channels: int,
        *,
        measured: Sequence[Sequence[int]] = (),
        mask_channels: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs)
        self.channels = channels
        self.measured = [[int(value), int(mask)] for value, mask in measured]
        masks = {*map(int, mask_channels), *(mask for _, mask in self.measured)}
        self.mask_channels = sorted(masks)
        named = [*masks, *(value for value, _ in self.measured)]
        if not all(0 <= channel < channels for channel in named):
            raise ValueError(
                f"Channel numbers must be from 0 to {channels - 1}. Received: "
                f"measured={measured}, mask_channels={mask_channels}"
            )
        self.input_spec = keras.InputSpec(ndim=3, axes={-1: channels})
        # Both are [knots, channels]. Until `adapt`, the scale is the identity.
        identity = np.repeat(_SCORES[:, None], channels, axis=1)
        self.knots = self._add_table("knots", identity)
        self.scores = self._add_table("scores", identity)
        self.width = channels + len(self.mask_channels) + 1
        summaries = 2 * self.width + (len(SUMMARIES) - 2) * len(self.measured)
        self.centre = self._add_table("centre", np.zeros(summaries))
        self.spread = self._add_table("spread", np.ones(summaries))
        self.built = True

    def _add_table(self, name: str, value: np.ndarray) -> Any:
        table = self.add_weight(
            name=name, shape=value.shape, initializer="zeros", trainable=False
        )
        table.assign(value)
        return table

    def adapt(
        self,
        windows: np.ndarray,
        patients: np.ndarray | None = None,
        smallest_group: int = SMALLEST_GROUP,
    ) -> None:
        """Learns each channel's scale from `[stays, steps, channels]`.

        A saved model holds the scale, so each of its quantiles is a mean over
        `smallest_group` patients. A channel that fewer have becomes 0 throughout.

        Args:
            windows: The training stays.
            patients: Whose each stay is. By default each is another patient's.
            smallest_group: The fewest patients that a quantile may describe.
        """
        if not np.isfinite(windows).all():
            raise ValueError("`adapt` needs finite windows. Fill their gaps first.")
        real = windows.any(axis=-1)
        mask_of = {pair[0]: pair[1] for pair in self.measured}
        patients = np.arange(len(windows)) if patients is None else np.asarray(patients)
        scales = []
        for channel in range(self.channels):
            rows = windows[..., mask_of[channel]] > 0 if channel in mask_of else real
            values, owners = windows[..., channel][rows], patients[np.nonzero(rows)[0]]
            scales.append(_scale(values, owners, smallest_group))
        knots, scores = np.stack(scales, axis=-1)
        self.knots.assign(knots)
        self.scores.assign(scores)

        sample = windows[:: -(-len(windows) // _STAYS_FOR_MOMENTS)]
        parts = np.array_split(sample, -(-len(sample) // 64))
        found = [self._encode(ops.convert_to_tensor(p, "float32"))[1] for p in parts]
        summary = np.concatenate([ops.convert_to_numpy(part) for part in found])
        self.centre.assign(summary.mean(axis=0))
        self.spread.assign(summary.std(axis=0) + _SPREAD_FLOOR)

    def call(self, window: Any) -> tuple[Any, Any]:
        encoded, summary = self._encode(window)
        z = (summary - self.centre) / self.spread
        return encoded, ops.relu(ops.concatenate([z, z - 1, -z, -z - 1], axis=-1))

    def _encode(self, window: Any) -> tuple[Any, Any]:
        real = ops.any(ops.not_equal(window, 0), axis=-1, keepdims=True)
        real = ops.cast(real, window.dtype)  # [batch, steps, 1]
        scaled = self._interpolate(window) * real

        masks = ops.cast(_pick(window, self.mask_channels) > 0, window.dtype)
        recency = _recency(masks)  # [batch, steps, masks]
        # For each channel, whether its mask has fired; always so if it has none.
        slot = np.full(self.channels, len(self.mask_channels))
        for value, mask in self.measured:
            slot[value] = self.mask_channels.index(mask)
        seen = _pick(ops.concatenate([recency, real], axis=-1), list(slot)) > 0
        scaled = ops.where(ops.logical_or(seen, ops.not_equal(window, 0)), scaled, 0.0)
        # The scale would clip infinity to a value like any other.
        scaled = ops.where(ops.abs(window) < np.inf, scaled, np.nan)

        encoded = ops.concatenate([scaled, recency, real], axis=-1)
        return encoded, self._summary(window, encoded, real)

    def _interpolate(self, x: Any) -> Any:
        knots, scores = (ops.convert_to_tensor(t) for t in (self.knots, self.scores))
        slopes = ops.divide_no_nan(scores[1:] - scores[:-1], knots[1:] - knots[:-1])
        y = scores[0]
        # Segment by segment, so that memory does not grow with their number.
        for k in range(len(_SCORES) - 1):
            inside = ops.minimum(ops.maximum(x, knots[k]), knots[k + 1])
            y = y + (inside - knots[k]) * slopes[k]
        return y

    def _summary(self, window: Any, encoded: Any, real: Any) -> Any:
        values = [value for value, _ in self.measured]
        rest = _pick(encoded, [c for c in range(encoded.shape[-1]) if c not in values])
        # The square root spreads out the rates at which rare tests are ordered.
        mean = ops.divide_no_nan(ops.sum(rest, axis=1), ops.sum(real, axis=1))
        parts = [signed_root(mean), rest[:, -1]]
        if values:
            observed = _pick(window, [mask for _, mask in self.measured]) > 0
            found = summarize(_pick(encoded, values), ops.cast(observed, real.dtype))
            # A slope becomes a change over the window, of a size with the rest.
            slope = ops.tanh(found[..., -1:] * (window.shape[1] / 2))
            found = ops.concatenate([found[..., :-1], slope], axis=-1)
            parts.append(ops.reshape(found, (-1, len(values) * len(SUMMARIES))))
        return ops.concatenate(parts, axis=-1)

    def compute_output_shape(self, shape: tuple[Any, ...]) -> tuple[Any, Any]:
        return (shape[0], shape[1], self.width), (shape[0], 4 * self.centre.shape[0])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "channels": self.channels,
            "measured": self.measured,
            "mask_channels": self.mask_channels,
        }


def _pick(x: Any, channels: Sequence[int]) -> Any:
    return ops.take(x, np.array(channels, "int32"), axis=-1)


def _recency(masks: Any) -> Any:
    """`exp(-steps since the last 1 / _FADING_STEPS)`, or 0 before the first."""
    shift = 1
    # A running maximum by doubling, since Keras has no cumulative one.
    while shift < masks.shape[1]:
        earlier = ops.pad(masks[:, :-shift], [[0, 0], [shift, 0], [0, 0]])
        masks = ops.maximum(masks, earlier * float(np.exp(-shift / _FADING_STEPS)))
        shift *= 2
    return masks


def _scale(values: np.ndarray, patients: np.ndarray, smallest_group: int) -> np.ndarray:
    """The knots and scores, `[2, knots]`, of one channel's piecewise linear map."""
    if np.isin(values, (0, 1)).all():
        knots = scores = np.array([0.0, 1.0])
    else:
        normal = NormalDist()
        levels = [normal.cdf(score) for score in _SCORES]
        knots = pooled_quantiles(values, patients, levels, smallest_group)
        if not len(knots):
            return np.zeros((2, len(_SCORES)))
        values = np.sort(values)
        # Tied values share the middle of their ranks.
        ranks = values.searchsorted(knots) + values.searchsorted(knots, "right")
        middles = ranks / (2 * len(values))
        scores = np.clip([normal.inv_cdf(middle) for middle in middles], -3, 3)
    return np.pad([knots, scores], [(0, 0), (0, len(_SCORES) - len(knots))], "edge")
