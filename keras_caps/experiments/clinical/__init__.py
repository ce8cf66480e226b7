"""Diagnosis from ICU time series: cohorts, training, scoring and the study."""
