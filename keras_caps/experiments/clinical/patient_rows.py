"""The tables that have a row for each stay, which are kept apart from the report."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.data.label_kinds import LabelKinds
from keras_caps.experiments.runs.csv_files import write_csv
from keras_caps.experiments.runs.run_folder import RunFolder

PREDICTIONS = "private/predictions.csv"
LEFT_OUT_STAYS = "private/left_out_stays.csv"
LEFT_OUT_VARIABLES = "private/left_out_variables.csv"


def write_predictions(
    folder: RunFolder,
    stays: pd.DataFrame,
    labels: np.ndarray,
    kinds: LabelKinds,
    predictions: Mapping[str, np.ndarray],
) -> None:
    """Writes what is known of each of `stays`, its outcomes and every prediction."""
    outcomes = np.where(kinds.is_known(labels), labels, np.nan)
    columns = [stays.rename_axis("id").reset_index()]
    for i, label in enumerate(kinds.names):
        found = {f"{label}: {model}": of[:, i] for model, of in predictions.items()}
        columns.append(pd.DataFrame({label: outcomes[:, i]} | found))
    write_unless_empty(folder, PREDICTIONS, pd.concat(columns, axis=1))


def write_unless_empty(folder: RunFolder, name: str, table: pd.DataFrame) -> None:
    if len(table):
        with folder.writing(name) as path:
            write_csv(table, path)
