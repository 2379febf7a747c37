"""Counting what new rows have that training never saw, which the model has to leave out."""

import collections
import dataclasses

import numpy as np

from rp_jax.core.errors import InputError
from rp_jax.core.sparse import Csr
from rp_jax.data.features.schema import PART_SHIFT, Schema
from rp_jax.data.ids import Vocabulary

_PLENTY = 10  # rows, and nonzeros in each. Fewer, such as a new user and item, may all be new.


@dataclasses.dataclass(frozen=True)
class Unseen:
    """The counts for some rows. Those of several blocks add up with `+`.

    Attributes:
        rows: How many rows were counted.
        nonzeros: How many nonzeros they had.
        unseen: How many of those had ids that training never saw.
        by_column: For a table's columns of categories, the rows whose value training never saw.
    """

    rows: int = 0
    nonzeros: int = 0
    unseen: int = 0
    by_column: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def __add__(self, other: "Unseen") -> "Unseen":
        return Unseen(**{name: x + vars(other)[name] for name, x in vars(self).items()})

    @property
    def share(self) -> float:
        """Of the nonzeros, those that are unseen."""
        return self.unseen / max(self.nonzeros, 1)

    def check_some_were_seen(self) -> None:
        """Refuses many long rows without one known id, which would all get the same answer."""
        is_plenty = self.rows >= _PLENTY and self.nonzeros >= _PLENTY * self.rows
        if is_plenty and self.unseen == self.nonzeros:
            raise InputError(
                f"training saw none of the ids in these {self.rows:,} rows; "
                "make their features as the training rows' were made"
            )

    def __str__(self) -> str:
        """Names a column whose values are mostly new, as they are if its codes have changed."""
        lines = [f"{self.share:.1%} of the rows' features were unseen in training, and are unused."]
        lines += [
            f"Column {name!r} has a value that training never saw in {count / self.rows:.0%} of "
            "the rows. Check that it is written as in training."
            for name, count in self.by_column.most_common()
            if count > self.rows / 2
        ]
        return "\n".join(lines)


def new_categories(X: Csr, schema: Schema, vocabulary: Vocabulary) -> collections.Counter[str]:
    """`Unseen.by_column` for rows that `schema` made. Columns of numbers are left out."""
    names = {column.name for column in schema.columns if not column.quantity}
    is_counted = np.array([kind == "category" and name in names for name, kind in schema.parts])
    if not is_counted.any():
        return collections.Counter()
    ids = X.trimmed().ids
    ids = ids[is_counted[ids >> PART_SHIFT]]
    parts, counts = np.unique(ids[vocabulary.numbers(ids) < 0] >> PART_SHIFT, return_counts=True)
    columns = [schema.parts[part].column for part in parts]
    return collections.Counter(dict(zip(columns, counts.tolist(), strict=True)))
