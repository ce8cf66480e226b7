import shutil

import numpy as np
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import roc_auc_score

from tests.builders.helpers import examples, read_text_table, refused
from tfds_builders.icu.variables import VARIABLE_OF_ITEM
from tfds_builders.mimic3_phenotyping import prepare, prepare_simulated, simulate


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_seed_decides_the_files(simulated, tmp_path):
    assert contents(simulate(tmp_path, stays=14, seed=2)) != contents(simulated)
    assert contents(simulate(tmp_path, stays=14, seed=1)) == contents(simulated)


def test_copied_tables_are_known_to_be_simulated(simulated, tmp_path):
    copy = shutil.copytree(simulated, tmp_path / "copy")
    (copy / "SIMULATED.md").unlink()
    metadata = prepare(copy).info.metadata
    assert metadata["simulated"] and "SIMULATED" in metadata["account"]["notes"][0]


def test_other_tables_are_never_overwritten(database):
    before = contents(database.write())
    with refused("the simulator did not write"):
        simulate(database.folder, stays=10)
    assert contents(database.folder) == before


def test_smallest_cohort(tmp_path):
    assert len(examples(prepare_simulated(stays=7, data_dir=tmp_path))) == 7
    assert prepare_simulated(stays=7, data_dir=tmp_path).was_reused
    with refused("at least 7 stays", "stays=6"):
        prepare_simulated(stays=6, data_dir=tmp_path)


def test_full_load_has_the_real_width_and_share_of_ignored_rows(tmp_path):
    path = simulate(tmp_path, stays=7, full_load=True) / "CHARTEVENTS.csv"
    items = read_text_table(path).ITEMID.astype(int)
    assert 0.15 < items.isin(VARIABLE_OF_ITEM).mean() < 0.19
    assert 95 < path.stat().st_size / len(items) < 115


def test_diagnoses_are_learnable_and_not_from_the_last_hours_alone():
    builder = prepare_simulated(stays=1500)
    stays = list(examples(builder).values())
    assert len(stays) == 1500
    channels = [value for value, _ in builder.info.metadata["continuous"].values()]
    hours = np.arange(-50, 0)
    windows = np.array(
        [s["series"].take(len(s["series"]) + hours, 0, mode="clip") for s in stays]
    )
    windows = windows[..., channels].reshape(1500, 10, 5, -1).mean(axis=2)
    labels = np.array([stay["labels"] for stay in stays])

    def macro_auc(x):
        x = x.reshape(len(x), -1).astype(float)
        x = (x - x.mean(0)) / (x.std(0) + 1e-6)
        model = RidgeClassifier(300).fit(x[:1100], labels[:1100])
        return roc_auc_score(labels[1100:], model.decision_function(x[1100:]))

    assert 0.78 < macro_auc(windows) < 0.92
    assert macro_auc(windows[:, -1]) < macro_auc(windows) - 0.05
