"""A simulated cohort in MIMIC-III's or MIMIC-IV's schema. It holds no real patient."""
