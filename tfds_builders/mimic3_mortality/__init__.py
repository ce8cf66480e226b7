"""MIMIC-III's mortality benchmark, and a simulated cohort in the same schema."""

from tfds_builders.mimic3_mortality.builder import Mimic3Mortality

prepare = Mimic3Mortality.prepare
prepare_simulated = Mimic3Mortality.prepare_simulated
simulate = Mimic3Mortality.simulate

__all__ = ["Mimic3Mortality", "prepare", "prepare_simulated", "simulate"]
