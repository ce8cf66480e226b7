"""The cases, by a name for flags and a title for tables. It loads no Keras."""

OURS = "keras-caps"
CASES = {
    "votes-small": "spectral, given votes 25x32x15",
    "votes-large": "spectral, given votes 10x1152x16",
    "spectral-linear": "spectral, linear, 1152x8 to 10x16",
    "spectral-residual": "spectral, residual, 32x15 to 25x15",
    "spectral-odd": "spectral, linear, 211x7 to 11x13",
    "dynamic": "dynamic, 1152x8 to 10x16",
    "agglomerative": "agglomerative, 1152x8 to 10x16",
    "dynamic-odd": "dynamic, 211x7 to 11x13",
    "em-small": "EM, 32x15 to 25x15",
    "em-large": "EM, 1152x16 to 10x16",
    "em-odd": "EM, 211x7 to 11x13",
    "conv-em": "EM convolution, 8 to 16 types",
    "shared-wide": "dynamic, shared, 100x256 to 10x16",
    "shared-square": "dynamic, shared, 50x64 to 4x64",
    "self-attention": "self-attention, 1152x8 to 10x16",
    "self": "self-routing, 1152x8 to 10x16",
    "variational": "variational, 1152x8 to 10x16",
    "inverted-attention": "inverted attention, 1152x8 to 10x16",
    "interest": "interest, 1152x8 to 10x16",
}
