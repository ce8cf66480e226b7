"""Small tables typed as text, and the stays that they are read as."""

import functools
import io

import pandas as pd

from keras_caps.experiments.clinical.data import events, own_tables
from keras_caps.experiments.clinical.data.rules import Rules, as_input_errors


def table(rows, header="id,time,variable,value"):
    """A data frame from lines of CSV with ` / ` between them."""
    return pd.read_csv(io.StringIO(f"{header}\n" + rows.replace(" / ", "\n")))


def load(tables, step=1.0, steps=None, **options):
    """Reads events that have no labels, and keeps every variable."""
    rules = Rules(**options)
    read = functools.partial(events.read_tables, tables=tables)
    with as_input_errors(), events.EventLog(rules) as log:
        read(log)
        found = own_tables.EventFilter(
            log, own_tables.Source(read, None, rules), (), True
        )
        return found.stays(step, steps)


def stays_of(tables, **options):
    series = load(tables, **options).series
    return dict(zip(series.names, series, strict=True))


def by_id(cohort):
    series = [*cohort.train.series, *cohort.validation.series, *cohort.test.series]
    return dict(zip(cohort.stays.index, series, strict=True))
