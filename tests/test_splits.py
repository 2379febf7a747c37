"""Which rows are held out, and which count as copies of one another."""

import numpy as np
import pandas as pd
import pytest

from rp_jax.data.copies import content_keys
from rp_jax.data.features import infer_frame_schema
from rp_jax.pipeline.loading import examples_of
from rp_jax.training.splits import joint_groups, validation_folds
from tests.support import documents


def test_folds_are_disjoint_stratified_and_keep_rare_classes_in_training():
    y = np.repeat([0, 1, 2, 3], [80, 20, 2, 1])
    folds = validation_folds(y, np.arange(103), 0.2, 5, seed=0)
    assert sorted(np.concatenate(folds)) == list(range(102))
    for fold in folds:
        assert np.bincount(y[fold])[:2].tolist() == [16, 4]
        assert set(np.delete(y, fold)) == {0, 1, 2, 3}


def test_one_of_five_positives_in_many_rows_is_held_out():
    y = 1 * (np.arange(100_000) % 20_000 == 7)
    [fold] = validation_folds(y, np.arange(len(y)), 0.1, 1, seed=0)
    assert np.bincount(y[fold]).tolist() == [10_000, 1]


@pytest.mark.parametrize("seed", range(20))
def test_no_fold_cuts_a_group_or_takes_all_of_a_class(seed):
    rng = np.random.default_rng(seed)
    groups = joint_groups(rng.zipf(1.5, 200) % rng.integers(3, 60))
    y = np.unique(rng.zipf(2, 200) % 6, return_inverse=True)[1]
    for fold in validation_folds(y, groups, 0.2, 5, seed):
        assert not set(groups[fold]) & set(np.delete(groups, fold))
        assert set(np.delete(y, fold)) == set(y)


def test_groups_join_through_either_key():
    groups = joint_groups(np.array([5, 5, 6, 7, 8]), np.array([1, 2, 2, 3, 4]))
    assert groups.tolist() == [0, 0, 0, 1, 2]


def share_taken_for_copies(X, as_table, strata=1):
    X = pd.DataFrame(X) if as_table else X
    schema = infer_frame_schema(X) if as_table else None
    keys = content_keys(examples_of(X, np.zeros(X.shape[0]), "rows", schema=schema), schema, strata)
    _, which, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return np.mean(counts[which] > 1)


@pytest.mark.parametrize("as_table", [False, True])
@pytest.mark.parametrize(("columns", "values"), [(2, 2), (6, 2), (8, 2), (1, 100), (2, 15)])
def test_rows_of_a_few_common_values_agree_by_chance(columns, values, as_table):
    X = np.random.default_rng(0).integers(values, size=(2000, columns))
    assert share_taken_for_copies(X, as_table) < 0.01


@pytest.mark.parametrize("as_table", [False, True])
@pytest.mark.parametrize(("columns", "values"), [(20, 2), (7, 5), (3, 1000)])
def test_rows_that_chance_would_not_repeat_are_copies(columns, values, as_table):
    X = np.random.default_rng(0).integers(values, size=(1000, columns))
    assert share_taken_for_copies(np.tile(X, (3, 1)), as_table) == 1


def test_repeated_texts_are_copies():
    assert share_taken_for_copies(documents(300)[0][np.arange(600) // 2], False) == 1
    names = ["".join(np.random.default_rng(i).choice(list("abcdefgh"), 7)) for i in range(200)]
    X = [*names, *names]
    schema = infer_frame_schema(X)
    keys = content_keys(examples_of(X, np.zeros(400), "rows", schema=schema), schema)
    assert (keys[:200] == keys[200:]).all()


def test_a_handful_of_rows_that_come_again_and_again_can_still_be_split():
    X = documents(4)[0]
    assert share_taken_for_copies(X[np.arange(80) % 4], False) == 0
    assert share_taken_for_copies(X[np.arange(12) % 4], False, strata=4) == 0
