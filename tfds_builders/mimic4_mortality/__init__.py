"""MIMIC-IV's mortality benchmark, and a simulated cohort in the same schema."""

from tfds_builders.mimic4_mortality.builder import Mimic4Mortality

prepare = Mimic4Mortality.prepare
prepare_simulated = Mimic4Mortality.prepare_simulated
simulate = Mimic4Mortality.simulate

__all__ = ["Mimic4Mortality", "prepare", "prepare_simulated", "simulate"]
