"""The study of Bahadori (2018): its runs, tables, verdicts, figures and report."""
