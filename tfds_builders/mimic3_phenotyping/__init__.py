"""MIMIC-III's phenotyping benchmark, and a simulated cohort in the same schema."""

from tfds_builders.mimic3_phenotyping.builder import Mimic3Phenotyping

prepare = Mimic3Phenotyping.prepare
prepare_simulated = Mimic3Phenotyping.prepare_simulated
simulate = Mimic3Phenotyping.simulate

__all__ = ["Mimic3Phenotyping", "prepare", "prepare_simulated", "simulate"]
