"""MIMIC-IV's phenotyping benchmark, and a simulated cohort in the same schema."""

from tfds_builders.mimic4_phenotyping.builder import Mimic4Phenotyping

prepare = Mimic4Phenotyping.prepare
prepare_simulated = Mimic4Phenotyping.prepare_simulated
simulate = Mimic4Phenotyping.simulate

__all__ = ["Mimic4Phenotyping", "prepare", "prepare_simulated", "simulate"]
