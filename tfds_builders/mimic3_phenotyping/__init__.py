"""The MIMIC-III phenotyping benchmark, and a simulated cohort in the same schema."""

from tfds_builders.mimic3_phenotyping.builder import Mimic3Phenotyping, prepare
from tfds_builders.mimic3_phenotyping.simulator.writing import (
    prepare_simulated,
    simulate,
)

__all__ = ["Mimic3Phenotyping", "prepare", "prepare_simulated", "simulate"]
