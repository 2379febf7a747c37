"""Choosing the rows to hold out for validation."""

import numpy as np
import scipy.sparse.csgraph

from rp_jax.core.errors import InputError
from rp_jax.data.dataset import Examples
from rp_jax.training.tasks import UNSEEN, Classes, Task


def validation_folds(
    strata: np.ndarray, groups: np.ndarray, share: float, count: int, seed: int
) -> list[np.ndarray]:
    """At most `count` disjoint sets of rows, each with about `share` of every stratum.

    No group is cut. A stratum with two groups or more is in the first fold, however rare it is. A
    stratum's only group is never held out, and nor is a group with most of the stratum's rows.

    Args:
        strata: `[n]` small whole numbers, such as class indices.
        groups: `[n]` numbers from zero, with none left out.
        share: It is rounded to one over a whole number.
        count: The most folds.
        seed: For the order of the groups.
    """
    sizes = np.bincount(groups)
    # A group belongs to the rarest stratum among its rows.
    rarity = np.argsort(np.argsort(np.bincount(strata), kind="stable"))[strata]
    stratum = np.full(len(sizes), rarity.max())
    np.minimum.at(stratum, groups, rarity)

    is_eligible = 2 * sizes <= np.bincount(stratum, sizes)[stratum]
    order = np.random.default_rng([seed, 0]).permutation(np.flatnonzero(is_eligible))
    order = order[np.argsort(stratum[order], kind="stable")]
    # Lay each stratum's groups end to end, and cut that line into equal parts.
    totals = np.bincount(stratum[order], sizes[order])
    starts = np.cumsum(sizes[order]) - sizes[order] - (np.cumsum(totals) - totals)[stratum[order]]
    fold = np.full(len(sizes), -1)
    fold[order] = starts * round(1 / share) // totals[stratum[order]]

    folds = (np.flatnonzero(fold[groups] == number) for number in range(count))
    return [rows for rows in folds if len(rows)]


def joint_groups(key: np.ndarray, other_key: np.ndarray | None = None) -> np.ndarray:
    """Numbers the rows from zero, so that rows which agree on either `[n]` key share a number."""
    codes = [
        np.unique(each, return_inverse=True)[1] for each in (key, other_key) if each is not None
    ]
    if len(codes) == 1:
        return codes[0]
    # The two keys' values are a graph's nodes, and each row is an edge between its own two.
    first, second = codes[0], codes[1] + codes[0].max() + 1
    size = second.max() + 1
    links = scipy.sparse.coo_array((np.ones(len(first)), (first, second)), (size, size))
    return scipy.sparse.csgraph.connected_components(links, directed=False)[1][first]


def check_folds(folds: list[np.ndarray], examples: Examples) -> list[np.ndarray]:
    """Refuses examples of which nothing could be held out."""
    if not folds:
        raise InputError(
            f"{examples.name}: too few distinct rows or groups; validation needs more than one "
            "sample of a class, or rows of its own from --validation"
        )
    return folds


def with_known_classes(examples: Examples, task: Task) -> Examples:
    """A user's validation rows, without those of classes that training lacks and cannot learn."""
    if not isinstance(task, Classes):
        return examples
    known = np.flatnonzero(task.encode(examples.y, examples.name) != UNSEEN)
    if not len(known):
        raise InputError(f"{examples.name}: none of its labels occurs in the training rows")
    return examples.subset(known)
