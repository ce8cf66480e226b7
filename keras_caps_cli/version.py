"""The package's version, here so that reading it does not load Keras."""

VERSION = "0.2.0"
