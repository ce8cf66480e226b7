"""Makes a `Cohort` from a built dataset, from tables or from MEDS."""
