"""The report about a cohort, and how well a model does on it."""
