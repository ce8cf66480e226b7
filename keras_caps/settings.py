"""Every setting, declared once. Flags, checks and search spaces derive from these.

This file imports only the standard library: the command reads it for `--help`
without loading the package, and so without Keras.
"""

import dataclasses
import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

VERSION = "0.3.0"


@dataclasses.dataclass(frozen=True)
class Numbers:
    """The numbers above 0, or from 0, that are less than `below`."""

    whole: bool = False
    zero: bool = False
    below: float = math.inf

    def __contains__(self, value: object) -> bool:
        if not isinstance(value, Integral if self.whole else Real):
            return False
        return 0 < float(value) < self.below or (self.zero and value == 0)

    def __str__(self) -> str:
        kind = "a whole number" if self.whole else "a number"
        end = f" to below {self.below}" if self.below < math.inf else ""
        return f"{kind} {'from' if self.zero else 'above'} 0{end}"


COUNT, COUNT_OR_ZERO = Numbers(whole=True), Numbers(whole=True, zero=True)
POSITIVE, POSITIVE_OR_ZERO = Numbers(), Numbers(zero=True)
SHARE, SWITCH = Numbers(zero=True, below=1), (True, False)


class Between(NamedTuple):
    """A search range on a log scale. `usual` stands in for a default of None."""

    low: float
    high: float
    usual: float | None = None


@dataclasses.dataclass(frozen=True)
class Setting:
    """One value that a user can set, by keyword or by the flag of the same name.

    Attributes:
        range: The values allowed: `Numbers`, or a tuple of choices.
        search: The values that a search tries, beside the default.
        by: The defaults of the networks or routings that have their own.
        unused_by: The networks, routings or losses that have no use for it.
        shown: What `--help` gives as the default, where that takes words.
    """

    name: str
    default: Any
    range: Any
    help: str
    search: Between | tuple[Any, ...] | None = None
    by: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    unused_by: tuple[str, ...] = ()
    shown: str | None = None

    def __call__(self, default: Any, **changes: Any) -> Self:
        """The same setting, as one routing or task has it."""
        return dataclasses.replace(self, default=default, **changes)

    def default_for(self, *choices: str | None) -> Any:
        own = (self.by[key] for key in choices if key and key in self.by)
        return next(own, self.default)


class Registered:
    """A routing: its layer as `"module:Class"`, and its settings at their defaults.

    A setting is passed to the layer as the keyword of the same name. A routing that is
    not `searched` takes part only in a search that names it. The image networks give
    a `squashed` one squashed children, and leave the votes' scale free for the others.
    As published, one that is `exclusive` has activations that sum to one, and so trains
    with cross-entropy.
    """

    def __init__(
        self,
        layer: str,
        *settings: Setting,
        transform: str = "linear",
        searched: bool = True,
        squashed: bool = False,
        exclusive: bool = False,
    ) -> None:
        self.layer, self.searched = layer, searched
        self.squashed, self.exclusive = squashed, exclusive
        self.settings = {s.name: s for s in (TRANSFORM(transform), *settings)}


# A table reads best with a row to a line or two.
# fmt: off
TRANSFORM = Setting("transform", None, ("residual", "linear", "matrix"),
                    "how votes are made", ("linear", "residual"))
ITERATIONS = Setting("iterations", 3, COUNT, "rounds of routing", (2, 3, 4, 5))
KL_WEIGHT = Setting("kl_weight", 1.0, POSITIVE, "of dynamic routing")
TEMPERATURE = Setting("temperature", 0.1, POSITIVE, "of the couplings",
                      Between(0.01, 1))
COOLING = Setting("cooling", 1.0, POSITIVE,
                  "the first iteration's temperature over the last's")
# These three reach the layer as schedules of `temperature` and `eta`.
TEMPERATURE_START = Setting("temperature_start", None, POSITIVE,
                            "anneal the temperature from this value")
ETA_START = Setting("eta_start", None, POSITIVE,
                    "spectral routing's eta at the first batch", Between(1, 20, 10.0))
ETA_END = Setting("eta_end", None, POSITIVE, "its final value", Between(5, 40, 20.0))

# The registry. A line here gives a routing its flags, its search space and its place
# in `keras_caps.layers.ROUTINGS` and in every job.
ALGORITHMS = {
    "spectral": Registered("keras_caps.layers.spectral_capsule:SpectralCapsule",
                           ETA_START, ETA_END, transform="residual", squashed=True),
    "em": Registered("keras_caps.layers.em_routing:EMRouting",
                     ITERATIONS(3), transform="residual"),
    "dynamic": Registered("keras_caps.layers.dynamic_routing:DynamicRouting",
                          ITERATIONS(3), KL_WEIGHT, squashed=True),
    "agglomerative": Registered(
        "keras_caps.layers.agglomerative_routing:AgglomerativeRouting",
        ITERATIONS(5), TEMPERATURE, TEMPERATURE_START, COOLING),
    # Searched on request, so that a search with the same seed draws the same trials.
    "self-attention": Registered(
        "keras_caps.layers.self_attention_routing:SelfAttentionRouting",
        searched=False, squashed=True),
    "self": Registered("keras_caps.layers.self_routing:SelfRouting",
                       searched=False, exclusive=True),
    "variational": Registered(
        "keras_caps.layers.variational_routing:VariationalRouting",
        ITERATIONS(3), searched=False, squashed=True),
    "inverted-attention": Registered(
        "keras_caps.layers.inverted_attention_routing:InvertedAttentionRouting",
        ITERATIONS(2), searched=False),
    "interest": Registered("keras_caps.layers.interest_routing:InterestRouting",
                           ITERATIONS(3), searched=False, squashed=True),
}
# fmt: on


def routings_with(name: str) -> list[str]:
    return [routing for routing, entry in ALGORITHMS.items() if name in entry.settings]


def _routing_settings(*own: Setting, without: str = "") -> list[Setting]:
    """The settings of all routings, with a task's `own` in place of their namesakes."""
    found: dict[str, Setting] = {}
    for routing, entry in ALGORITHMS.items():
        for name, setting in entry.settings.items():
            by = {**found[name].by} if name in found else {}
            if setting.default is not None:
                by[routing] = setting.default
            found[name] = setting(None, by=by)
    for setting in own:
        inherited = found[setting.name].by if setting.default is None else {}
        found[setting.name] = setting(setting.default, by={**inherited, **setting.by})
    return [setting for name, setting in found.items() if name != without]


class Task:
    """A task's settings.

    Args:
        network: Those of the network. The first chooses the routing.
        training: Those of its training.
        presets: Other defaults, each set named after the data that it suits.
    """

    def __init__(
        self,
        network: list[Setting],
        training: list[Setting],
        presets: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        self.network, self.training, self.presets = network, training, presets or {}
        self.settings = {setting.name: setting for setting in (*network, *training)}
        self.routing = network[0].name

    def defaults(self, preset: str | None = None) -> dict[str, Any]:
        """None stands for a default that depends on the network or routing."""
        if preset is not None and preset not in self.presets:
            raise ValueError(
                f"`preset` must be one of {tuple(self.presets)}. "
                f"Received: preset={preset!r}"
            )
        usual = {name: None if s.by else s.default for name, s in self.settings.items()}
        return {**usual, **self.presets.get(preset or "", {})}

    def complete(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """All the settings: those given, checked, and the defaults of the rest."""
        given = dict(given)
        defaults = self.defaults(given.pop("preset", None))
        for name, value in given.items():
            if name not in defaults:
                raise ValueError(
                    f"There is no setting {name!r}. Choose from {[*defaults]}."
                )
            allowed = self.settings[name].range
            is_optional = defaults[name] is None or routings_with(name)
            if value not in allowed and not (value is None and is_optional):
                kind = f"one of {allowed}" if isinstance(allowed, tuple) else allowed
                raise ValueError(f"`{name}` must be {kind}. Received: {name}={value!r}")
        return defaults | given

    def choices(self, values: Mapping[str, Any]) -> tuple[str | None, str]:
        """The network and the routing, on which the other settings depend."""
        network = values.get("network") or self.defaults().get("network")
        routing = self.settings[self.routing].default_for(network)
        return network, values.get(self.routing) or routing

    def uses(self, name: str, values: Mapping[str, Any]) -> bool:
        network, routing = self.choices(values)
        loss = values.get("loss") or self.defaults().get("loss")
        if {network, routing, loss} & {*self.settings[name].unused_by}:
            return False
        users = routings_with(name)
        has_routing = network not in self.settings[self.routing].unused_by
        return not users or (has_routing and routing in users)

    def unused(self, given: Mapping[str, Any]) -> list[str]:
        """The settings that are given, are not the defaults, and would do nothing."""
        defaults = self.defaults(given.get("preset"))
        return [
            name
            for name, default in defaults.items()
            if given.get(name) not in (None, default) and not self.uses(name, given)
        ]

    def in_effect(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """What to build and train with. An unused setting is back at its default."""
        values, defaults = self.complete(given), self.defaults()
        choices = self.choices(values)
        for name, setting in self.settings.items():
            if not self.uses(name, values):
                values[name] = defaults[name]
            elif values[name] is None and setting.by:
                values[name] = setting.default_for(*choices)
        return values


_ROUTINGS = tuple(ALGORITHMS)
SEARCHED = tuple(name for name, entry in ALGORITHMS.items() if entry.searched)
BASELINES = ("gru", "conv", "logistic")
_LINEAR = ("logistic",)
# The preset for cohorts of fewer training stays than this.
SMALL_COHORT, SMALL_COHORT_STAYS = "small-cohort", 2000

# fmt: off
ROUTING = Setting("routing", "spectral", _ROUTINGS, "the routing algorithm", SEARCHED)
PRIMARY_DIM = Setting("primary_dim", 8, COUNT, "the size of a primary capsule")
CAPSULE_DIM = Setting("capsule_dim", 16, COUNT,
                      "the size of a hidden or output capsule")
CAPSULE_DROPOUT = Setting("capsule_dropout", 0.0, SHARE,
                          "the share of child capsules dropped in training")
EPOCHS = Setting("epochs", 10, COUNT, "the most epochs to train for")
SCHEDULE_EPOCHS = Setting("schedule_epochs", None, COUNT,
                          "the epochs that rates and margins are annealed over",
                          shown="--epochs")
BATCH_SIZE = Setting("batch_size", 64, COUNT, "examples in a batch")
LEARNING_RATE = Setting("learning_rate", 0.005, POSITIVE, "Adam's highest rate",
                        Between(0.00125, 0.02), by={"capsnet": 0.001})
SEED = Setting("seed", 0, Numbers(whole=True, zero=True, below=2**32),
               "of every random choice")

# One routing layer by itself, in a model of the user's own.
# Its ranges lie around the layers' defaults, and reach the published values too.
LAYER = Task(
    [
        ROUTING,
        *_routing_settings(
            TRANSFORM("linear"),
            TEMPERATURE(None, by={"agglomerative": 1.0}, search=Between(0.05, 5)),
            ETA_START(None, search=Between(1, 20, 5.0)),
            ETA_END(None, search=Between(5, 40, 10.0)),
        ),
    ],
    [],
)

PHENOTYPING = Task(
    [
        Setting("model", "spectral", (*_ROUTINGS, *BASELINES),
                "a routing, or a baseline without capsules", SEARCHED),
        Setting("steps", 50, COUNT, "how many of a stay's last steps are read",
                shown="for your own data, those of its span; otherwise 50"),
        Setting("filters", 32, COUNT, "the width of the convolutions or GRU layers",
                unused_by=_LINEAR),
        Setting("features", 120, COUNT, "the features that capsules are made from",
                unused_by=_LINEAR),
        Setting("summaries", True, SWITCH,
                "read the hand-made features too; the paper reads only the series",
                unused_by=_LINEAR),
        Setting("input_dropout", 0.2, SHARE,
                "of the summaries; channels get half of it", unused_by=_LINEAR),
        Setting("dropout", 0.1, SHARE, "the share of features dropped in training",
                (0.1, 0.25, 0.4, 0.5), unused_by=_LINEAR),
        Setting("primary_capsules", 8, COUNT, "the number of primary capsules",
                (8, 16, 32), unused_by=BASELINES),
        PRIMARY_DIM(8, search=(4, 8, 15), unused_by=BASELINES),
        Setting("hidden_capsules", 0, COUNT_OR_ZERO,
                "the size of a further routing layer; 0 for none", unused_by=BASELINES),
        CAPSULE_DIM(15, search=(8, 15), unused_by=BASELINES),
        CAPSULE_DROPOUT(0.0, search=(0.0, 0.2, 0.4), unused_by=BASELINES),
        *_routing_settings(ETA_START(1.0), ETA_END(10.0), without="temperature_start"),
        Setting("eta_steps", 600, COUNT, "the batches from eta's start to its end",
                unused_by=(*BASELINES, *(r for r in _ROUTINGS if r != "spectral"))),
        Setting("skip", True, SWITCH,
                "connect the features to the output capsules' logits",
                unused_by=BASELINES),
    ],
    [
        Setting("loss", "bce", ("bce", "spread"),
                "binary cross-entropy or the spread loss"),
        EPOCHS(10, unused_by=_LINEAR),
        SCHEDULE_EPOCHS(None, unused_by=("bce",)),
        BATCH_SIZE(64, unused_by=_LINEAR),
        LEARNING_RATE(0.003, search=Between(0.00025, 0.006), by={}, unused_by=_LINEAR),
        Setting("weight_decay", 0.05, POSITIVE_OR_ZERO, "decoupled, as in AdamW",
                unused_by=_LINEAR),
        Setting("average_epochs", 1.0, POSITIVE_OR_ZERO,
                "the horizon of weight averaging; 0 for none", unused_by=_LINEAR),
        Setting("primary_weight", 10.0, POSITIVE,
                "the primary label's weight in the loss", unused_by=("spread",)),
        SEED,
    ],
    # Chosen on that dataset's validation split. With these, a network learns too
    # slowly for 25 labels of equal weight.
    {"physionet2012": {
        "learning_rate": 0.002, "input_dropout": 0.4, "dropout": 0.25,
        "eta_start": 4.0, "eta_end": 4.0, "weight_decay": 1.0, "average_epochs": 2.0,
        "primary_weight": 3.0},
     # For a network that is averaged with the baselines. On few stays it would overfit
     # the summaries, which the baselines read anyway, before it learned the series.
     SMALL_COHORT: {
        "summaries": False, "learning_rate": 0.005, "batch_size": 32, "epochs": 20,
        "input_dropout": 0.4, "dropout": 0.25, "eta_start": 4.0, "eta_end": 4.0,
        "weight_decay": 1.0, "average_epochs": 2.0}},
)
# Without the skip connection, capsules need a high `eta` to reach a risk near 0.
PRESETS_WITHOUT_SKIP = {
    preset: {"eta_start": 10.0, "eta_end": 20.0} for preset in PHENOTYPING.presets}

IMAGES = Task(
    [
        ROUTING("dynamic", by={"matrix": "em", "efficient": "self-attention"},
                unused_by=("plain",)),
        Setting("network", "small",
                ("small", "plain", "capsnet", "matrix", "efficient"),
                "small trains on a CPU, and plain is the same without capsules; "
                "capsnet, efficient and matrix are the papers'"),
        Setting("capsule_types", 4, COUNT, "primary capsules at each position",
                (2, 4, 8), by={"capsnet": 32, "matrix": 8, "efficient": 16}),
        CAPSULE_DIM(16, search=(4, 9, 16)),
        CAPSULE_DROPOUT(0.0, search=(0.0, 0.1, 0.3)),
        Setting("scaled", False, SWITCH,
                "the layers' default scaling, in place of their papers' formulas",
                unused_by=("plain",)),
        *_routing_settings(
            TRANSFORM("linear", by={"matrix": "matrix"}),
            # The layer's defaults make the hard choices that grouping needs.
            ITERATIONS(None, by={"agglomerative": 3}),
            TEMPERATURE(None, by={"agglomerative": 3.0}, search=Between(0.3, 10)),
        ),
    ],
    [
        EPOCHS(6), SCHEDULE_EPOCHS, BATCH_SIZE(64), LEARNING_RATE,
        Setting("shift", 0, COUNT_OR_ZERO,
                "move each training image by up to this many pixels"),
        Setting("mirror", False, SWITCH,
                "swap left and right in half of the training images"),
        SEED,
    ],
)

# By name, so that a new routing in the registry does not change the study.
OBJECT_HEADS = ("spectral", "em", "dynamic", "agglomerative", "dynamic-1",
                "max", "average", "attention", "evidence", "vote", "window")
# Each head's own defaults are those that the study's tuning chose on Fashion-MNIST.
OBJECTS = Task(
    [
        Setting("head", "spectral", OBJECT_HEADS,
                "a routing, or from max on a head without capsules"),
        Setting("sharpness", 2.5, POSITIVE, "the head's eta, or what stands for it",
                by={"spectral": 6.0, "em": 1.0, "dynamic": 0.4, "evidence": 1.0,
                    "vote": 1.0, "window": 0.4}),
        Setting("most_objects", 6, COUNT, "the most classes found in one image"),
    ],
    [
        Setting("loss", "bce", ("bce", "margin"),
                "binary cross-entropy or the margin loss",
                by=dict.fromkeys(("agglomerative", "max", "average", "attention"),
                                 "margin")),
        # The window trains as long in 8 epochs as spectral capsules do in 6.
        EPOCHS(6, by={"window": 8}), BATCH_SIZE(64), LEARNING_RATE(0.006, by={}),
        Setting("border", 2, COUNT_OR_ZERO,
                "blank pixels around a training object, within which it is moved"),
        Setting("smudges", 1, COUNT_OR_ZERO,
                "rectangles of noise at the edges of each training image"),
        Setting("scenes", 1000, COUNT,
                "the most test scenes of each kind, but all pairs in a column"),
        SEED,
    ],
)

SHAPES = Task(
    [
        # A search keeps to the routings whose couplings were made to group.
        ROUTING("agglomerative",
                search=tuple(r for r in SEARCHED if r not in ("spectral", "em"))),
        Setting("network", "small", ("small", "capsnet"),
                "small trains on a CPU; capsnet is the paper's"),
        PRIMARY_DIM(16, search=(8, 16, 32), by={"capsnet": 8}),
        CAPSULE_DIM(16, search=(8, 16, 32)),
        # The best in the temperature study.
        *_routing_settings(
            ITERATIONS(5),
            KL_WEIGHT(None, by={"dynamic": 0.5},
                      shown="0.5, and more above 5 iterations"),
            TEMPERATURE(None, by={"agglomerative": 0.03}, search=Between(0.01, 0.3),
                        shown="0.03, and more above 5 iterations"),
            TEMPERATURE_START(None, by={"agglomerative": 0.3}, search=Between(0.1, 1),
                              shown="0.3, or no annealing if --temperature is given"),
        ),
    ],
    [EPOCHS(5), SCHEDULE_EPOCHS, BATCH_SIZE(32), LEARNING_RATE, SEED],
)
# fmt: on

# What a phenotyping run can save as its `model.keras`.
AVERAGE, NETWORK = HAND_OVER = ("average", "network")

# A phenotyping study's models, and what sets each apart from spectral capsules.
STUDY_MODELS: dict[str, dict[str, Any]] = {
    **{model: {"model": model} for model in ("spectral", "em", *BASELINES)},
    "no-skip": {"skip": False},
    "spread": {"loss": "spread"},
}
DEFAULT_STUDY_MODELS = tuple(STUDY_MODELS)
HARD_CASES = ("combinations", "tenth")
STUDY_MODELS |= {routing: {"model": routing} for routing in ALGORITHMS}
