"""What training decided about a table's columns. A model keeps it, to read later files alike."""

import dataclasses
import functools
import json
from typing import Any, NamedTuple

PART_SHIFT = 47
"""A feature's id is its part's index, shifted left by this, plus a hash of this many bits."""

KINDS = ("text", "category", "number", "ignore")
"""What a user may ask a column to be."""

MAX_COLUMNS = 16_000  # At four parts each, every id stays below 2⁶³.
MAX_CELL_BYTES = 1 << 23
MAX_LABEL_COLUMNS = 10_000
MAX_LABEL_LENGTH = 1_000

_NAMES_SHOWN = 12


class Part(NamedTuple):
    """The features of one kind that come from one column.

    The kinds are "words", "characters", "category", "number", "bin", "missing" and "calendar".
    """

    column: str
    kind: str


class Quantity(NamedTuple):
    """What the cells of a numeric column are: a "number", perhaps with a unit, "date" or "time"."""

    kind: str
    unit: str = ""

    def __str__(self) -> str:
        return f"{self.kind} in {self.unit}" if self.unit else self.kind


@dataclasses.dataclass(frozen=True)
class Column:
    """How one column becomes features.

    Attributes:
        name: As the training table spells it, without surrounding spaces.
        parts: The kinds of its parts. An ignored column has none.
        why_ignored: For `Schema.describe`.
        case_sensitive: Whether training had categories that differ only in letter case.
        quantity: What the cells are, if they are read as numbers.
        center: The number that becomes zero.
        scale: The distance from `center` that becomes one.
        edges: The upper ends of all bins but the last.
        odd_cell: A training cell that was no such quantity. If there is one, such cells count as
            missing. If not, they are refused.
        notation: The decimal mark, or the order of day and month, in the training file.
    """

    name: str
    parts: tuple[str, ...] = ()
    why_ignored: str = ""
    case_sensitive: bool = False
    quantity: Quantity | None = None
    center: float = 0.0
    scale: float = 1.0
    edges: tuple[float, ...] = ()
    odd_cell: str = ""
    notation: str = dataclasses.field(default="", compare=False)

    def describe(self) -> str:
        """How the column is taken, in a few words."""
        if not self.parts:
            return f"ignored ({self.why_ignored})"
        if "characters" in self.parts:
            return "text"
        ways = [str(self.quantity)] if self.quantity else []
        taken = " and ".join(ways + [part for part in self.parts if part in ("category", "words")])
        if self.odd_cell:
            taken += f" (a cell such as {self.odd_cell!r} counts as missing)"
        return taken


@dataclasses.dataclass(frozen=True)
class Schema:
    """How a table becomes rows of features and labels.

    Attributes:
        columns: All but the label and group columns, sorted by name.
        labels: The label columns, in the order that the user gave.
        label_kind: "number" or "text" for one label column, "flags" for several, "" for none.
        label_notation: The decimal mark of numeric labels in the training file.
        boolean_labels: How training spelled false and true, if those are the labels.
        group: The column that names each row's group, if any.
    """

    columns: tuple[Column, ...]
    labels: tuple[str, ...] = ()
    label_kind: str = ""
    label_notation: str = dataclasses.field(default="", compare=False)
    boolean_labels: tuple[str, ...] = ()
    group: str = ""

    @functools.cached_property
    def used_columns(self) -> tuple[Column, ...]:
        """The columns that give features, which every later table must have."""
        return tuple(column for column in self.columns if column.parts)

    @functools.cached_property
    def parts(self) -> tuple[Part, ...]:
        """Feature `id` belongs to `parts[id >> PART_SHIFT]`."""
        return tuple(Part(column.name, kind) for column in self.columns for kind in column.parts)

    def describe(self) -> str:
        """One line for each way in which columns are taken, with the names of those columns."""
        names: dict[str, list[str]] = {}
        for column in self.columns:
            names.setdefault(column.describe(), []).append(column.name)
        lines = {"label": list(self.labels), "group": [self.group] if self.group else [], **names}
        return "\n".join(f"{how}: {listed(which)}" for how, which in lines.items() if which)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), allow_nan=False)

    @classmethod
    def from_json(cls, text: str) -> "Schema":
        def with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
            return {key: tuple(x) if isinstance(x, list) else x for key, x in fields.items()}

        fields = json.loads(text, object_hook=with_tuples)
        for column in fields["columns"]:
            column["quantity"] = column["quantity"] and Quantity(*column["quantity"])
        columns = tuple(Column(**column) for column in fields.pop("columns"))
        return cls(columns, **fields)


def listed(names: list[str], most: int = _NAMES_SHOWN) -> str:
    """The first names, safe to print on one line, and how many more there are."""
    shown = [name if name.isprintable() and name else repr(name) for name in names[:most]]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(name[:60] for name in shown) + rest


def is_frame(X: Any) -> bool:
    """Whether `X` is a table with named columns, or a sequence of strings."""
    if isinstance(X, list | tuple) or getattr(X, "ndim", None) == 1:
        # Numbers are not searched, as one row of a sparse array may have billions of zeros.
        is_strings = getattr(getattr(X, "dtype", None), "kind", "O") in "OUT"
        return is_strings and any(isinstance(item, str) for item in X)
    return hasattr(X, "__arrow_c_stream__") or hasattr(X, "__arrow_c_array__")
