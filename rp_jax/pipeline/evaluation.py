"""Running a model over the blocks of a file."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rp_jax.core.errors import InputError
from rp_jax.data.blocks import Block, is_text, labels_as_text
from rp_jax.data.readers.options import ReadOptions
from rp_jax.pipeline.model import Model, Outputs
from rp_jax.pipeline.unseen import Unseen
from rp_jax.system.terminal import format_table
from rp_jax.training import summaries
from rp_jax.training.metrics import Measured
from rp_jax.training.tasks import UNSEEN, Classes, Labels

_MOST_CLASSES_PRINTED = 12
_MOST_UNSEEN_NAMED = 10


class Evaluation(NamedTuple):
    """A model's results on labelled rows.

    Attributes:
        by_blend: For "model", and for any "network" and "baseline".
        unseen: What the rows have that training never saw.
        unseen_labels: Some of the classes that training never had.
    """

    by_blend: dict[str, Measured]
    unseen: Unseen
    unseen_labels: list[str]

    def summary(self) -> dict[str, Any]:
        fields = {"unseen_id_share": self.unseen.share, "unseen_labels": self.unseen_labels}
        return summaries.summary(self.by_blend, "test") | fields


def read_options(model: Model, keep: Iterable[str] = ()) -> ReadOptions:
    """How to read a file as the model's training file was read."""
    task = model.task
    return ReadOptions(
        keep=tuple(keep),
        schema=model.schema,
        label_names=task.names if isinstance(task, Labels) else (),
        text_labels=isinstance(task, Classes) and is_text(task.classes),
    )


def outputs_for(
    model: Model, blocks: Iterable[Block], name: str
) -> Iterator[tuple[Block, Outputs]]:
    """Each piece of the outputs, with the block that its `rows` refer to."""
    done = 0
    for block in blocks:
        try:
            yield from ((block, outputs) for outputs in model.blocks(block.X))
        except InputError as error:
            where = f", counting from row {done:,}" if done else ""
            raise InputError(f"{name}{where}: {error}") from None
        done += len(block.y)


def evaluate(model: Model, blocks: Iterable[Block], name: str) -> Evaluation:
    """Measures the model on labelled rows. A class that training never had counts as an error."""
    by_blend: dict[str, Measured] = collections.defaultdict(lambda: Measured(model.task))
    unseen, unseen_labels = Unseen(), set[str]()
    for block, outputs in outputs_for(model, blocks, name):
        y = block.y[outputs.rows]
        targets = model.task.encode(y, name)
        for blend, values in outputs.by_blend.items():
            by_blend[blend].add(values, targets, np.ones(len(y), np.float32))
        unseen += outputs.unseen
        if isinstance(model.task, Classes) and len(unseen_labels) < _MOST_UNSEEN_NAMED:
            unseen_labels.update(labels_as_text(y[targets == UNSEEN]).tolist())
    finished = {blend: measured.finish() for blend, measured in by_blend.items()}
    if isinstance(model.task, Classes) and (finished["model"].targets == UNSEEN).all():
        raise no_label_in_common(model.task, np.array(sorted(unseen_labels)), name)
    named = sorted(unseen_labels)[:_MOST_UNSEEN_NAMED]
    return Evaluation(finished, unseen, named)


def no_label_in_common(task: Classes, labels: np.ndarray, name: str) -> InputError:
    given, known = (", ".join(labels_as_text(np.unique(y)[:5])) for y in (labels, task.classes))
    return InputError(
        f"{name}: its labels, such as {given}, are none of training's, such as {known}"
    )


def as_text(fields: dict[str, Any], part: str) -> str:
    """The results for the "test" or "validation" rows, to print."""
    how = ", each predicted by a model that was trained without it" if part == "validation" else ""
    lines = [f"On {fields[f'{part}_rows']:,} {part} rows{how}:"]
    lines.append(format_table(summaries.overall_table(fields, part)))
    if "positive_class" in fields:
        lines.append(f"Detection and average precision are of class {fields['positive_class']}.")
    if 0 < len(classes := summaries.class_table(fields, part)) <= _MOST_CLASSES_PRINTED + 1:
        lines.append(format_table(classes))
    if count := fields.get(f"{part}_unseen_label_rows"):
        lines.append(
            f"Counted as errors: {count:,} of the rows, whose labels training never had "
            f"({', '.join(fields['unseen_labels'])})."
        )
    return "\n".join(lines)
