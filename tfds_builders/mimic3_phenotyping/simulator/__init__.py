"""A simulated cohort in MIMIC-III's schema. It holds no real patient."""
