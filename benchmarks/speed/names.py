"""The cases, by the names that the flags take."""

from typing import NamedTuple

from keras_caps.layers import ROUTINGS

OURS, EMPTY = "keras-caps", "empty"


class Spec(NamedTuple):
    """A layer from `children` capsules of `child_dim` numbers to `parents` of `dim`.

    Attributes:
        form: The transform; or `"shared"`, for one linear transform; or `"votes"`, if
            they are given; or `"conv"`, for 3x3 matrix transforms at stride 2 on 14x14.
    """

    routing: str
    children: int
    child_dim: int
    parents: int
    dim: int
    form: str = "linear"

    @property
    def title(self) -> str:
        sizes = f"{self.children}x{self.child_dim} to {self.parents}x{self.dim}"
        form = [self.form] * (self.form != "linear")
        return ", ".join([self.routing, *form, sizes])


SPECS = {
    **{name: Spec(name, 1152, 8, 10, 16) for name in ROUTINGS},
    "votes-small": Spec("spectral", 32, 15, 25, 15, "votes"),
    "votes-large": Spec("spectral", 1152, 16, 10, 16, "votes"),
    "spectral-residual": Spec("spectral", 32, 15, 25, 15, "residual"),
    "spectral-odd": Spec("spectral", 211, 7, 11, 13),
    "spectral-small": Spec("spectral", 23, 7, 5, 9),
    "dynamic-odd": Spec("dynamic", 211, 7, 11, 13),
    "dynamic-small": Spec("dynamic", 37, 8, 10, 16),
    "em-small": Spec("em", 32, 15, 25, 15),
    "em-large": Spec("em", 1152, 16, 10, 16),
    "em-odd": Spec("em", 211, 7, 11, 13),
    "conv-em": Spec("em", 8, 16, 16, 16, "conv"),
    "shared-wide": Spec("dynamic", 100, 256, 10, 16, "shared"),
    "shared-square": Spec("dynamic", 50, 64, 4, 64, "shared"),
}
CASES = {name: spec.title for name, spec in SPECS.items()}
