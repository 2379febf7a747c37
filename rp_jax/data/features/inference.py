"""Deciding from the training table what each of its columns is for."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from rp_jax.core.errors import InputError
from rp_jax.data.features.batches import ColumnIndex, Table, checked_batches, name_key
from rp_jax.data.features.kinds import FEW_VALUES, MOSTLY, infer_column, likely_values
from rp_jax.data.features.quantities import Parsed
from rp_jax.data.features.sampling import ColumnSample, sample_columns
from rp_jax.data.features.schema import KINDS, MAX_LABEL_COLUMNS, Quantity, Schema


def infer(
    tables: Sequence[Table], *, labels: Sequence[str], group: str, kinds: Mapping[str, str]
) -> Schema:
    """Reads the tables once, as the parts of one table, and decides how to take each column."""
    source = tables[0].name
    for name, kind in kinds.items():
        if kind not in KINDS:
            raise InputError(f"column {name!r}: the kind {kind!r} is not one of {', '.join(KINDS)}")
    if len(labels) > MAX_LABEL_COLUMNS:
        raise InputError(f"{len(labels):,} labels are more than the limit of {MAX_LABEL_COLUMNS:,}")
    roles = [*labels, *filter(None, [group])]
    batches = (batch for table in tables for batch in checked_batches(table, roles, list(kinds)))
    samples = sample_columns(batches, labels=labels, kinds=kinds)
    if not samples:
        raise InputError(f"{source}: the table has no rows")
    index = ColumnIndex(list(samples), source)
    roles = index.require(roles)
    if len(set(roles)) < len(roles):
        twice = max(roles, key=roles.count)
        raise InputError(f"column {twice!r} is given twice to --label or --group")
    asked = dict(zip(index.require(list(kinds)), kinds.values(), strict=True))
    for name in roles[: len(labels)]:
        if asked.get(name) == "ignore":
            raise InputError(f"column {name!r} is the label, and cannot be ignored")
    names = sorted(samples.keys() - set(roles), key=lambda name: (name_key(name), name))
    columns = tuple(infer_column(name, samples[name], asked.get(name, "")) for name in names)
    schema = Schema(columns, tuple(roles[: len(labels)]), group=roles[-1] if group else "")
    if not schema.parts:
        taken = schema.describe().replace("\n", "; ")
        raise InputError(
            f"{source}: no column is left to learn from ({taken}); "
            "to use an ignored one, name it with --text, --category or --number"
        )
    if len(labels) == 1:
        return _with_label_kind(schema, samples[roles[0]], asked.get(roles[0], ""))
    return dataclasses.replace(schema, label_kind="flags" if labels else "")


def _with_label_kind(schema: Schema, sample: ColumnSample, asked: str) -> Schema:
    parsed = Parsed(sample.cells, Quantity("number"))
    notation, values = likely_values(parsed, sample)
    is_plain = len(values) > 0 and not (
        sample.has_codes or sample.odd_cell or parsed.unreadable.any()
    )
    # Among measurements a stray word is a mistake to point out, not a reason for a class each.
    is_measured = (
        len(np.unique(values)) > FEW_VALUES
        and (values != np.floor(values)).any()
        and parsed.unreadable.mean() < 1 - MOSTLY
    )
    if asked == "number" or (not asked and (is_plain or is_measured)):
        return dataclasses.replace(schema, label_kind="number", label_notation=notation)
    spellings = {name.lower(): name for name in sorted(sample.cells.unique().to_pylist())}
    booleans = tuple(spellings.values()) if spellings.keys() <= {"true", "false"} else ()
    return dataclasses.replace(schema, label_kind="text", boolean_labels=booleans)
