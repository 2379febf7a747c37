"""A trained model, of rows or of images."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from rp_jax.auto.ensemble import Ensemble
from rp_jax.core.blocks import BLOCK, BLOCK_NONZEROS
from rp_jax.core.errors import InputError
from rp_jax.core.forks import check_not_forked
from rp_jax.core.sparse import Csr, check_rows
from rp_jax.cpu.runtime import prefetch_map
from rp_jax.data import features
from rp_jax.data.dataset import Examples
from rp_jax.data.features.schema import Schema, is_frame
from rp_jax.data.ids import Vocabulary
from rp_jax.data.readers.arrays import as_rows
from rp_jax.models.architectures import Architecture, ImageArchitecture
from rp_jax.pipeline.unseen import Unseen, new_categories
from rp_jax.training.scoring import Scorer, network_function
from rp_jax.training.tasks import Classes, Number, Task

_MOST_ROWS = 1 << 13  # in a block
_MOST_OUTPUTS = BLOCK // 16
_FIRST_IDS = 10  # Training that has all of these but not 0 surely counted from 1.


class Outputs(NamedTuple):
    """The results for a block of rows.

    Attributes:
        rows: Which rows these are.
        by_blend: `[n, outputs]` for "model", and for any "network" and "baseline".
        unseen: What they have that training never saw.
    """

    rows: slice
    by_blend: dict[str, np.ndarray]
    unseen: Unseen = Unseen()


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A network, and whatever else training put beside it.

    `X` is what the model was trained on. That is a data frame or a list of strings for a table, and
    images on the training images' scale for images. Otherwise it is a SciPy matrix or an array
    whose columns are the training file's ids; a sparse one may be wider or narrower than that file.

    Attributes:
        task: What it predicts.
        architecture: What `network` was built from.
        network: The Flax module.
        shape: Of the network's input for one row.
        ensemble: The linear models and the blends, if there are any.
        schema: How a table's columns become features.
        width: The columns of the training array, if it stated them.
        is_dense: Whether that array was dense, so that a later dense one must be as wide.
    """

    task: Task
    architecture: Architecture
    network: Any
    shape: tuple[int, ...]
    ensemble: Ensemble | None = None
    schema: Schema | None = None
    width: int | None = None
    is_dense: bool = False

    def predict(self, X: Any) -> np.ndarray:
        """The number that it predicts for each row."""
        assert isinstance(self.task, Number)
        return self.task.decode(self._outputs(X))

    def blocks(self, X: Any) -> Iterator[Outputs]:
        """The outputs for `X`, in blocks that are small however many outputs there are."""
        check_not_forked()
        most_rows = max(1, min(_MOST_ROWS, _MOST_OUTPUTS // self.task.outputs))
        score: Callable[[Any, slice], Outputs]
        if isinstance(self.architecture, ImageArchitecture):
            X, score = self._as_images(X), self._score_images
            spans = [slice(i, min(i + most_rows, len(X))) for i in range(0, len(X), most_rows)]
        else:
            X, score = self._as_rows(X), self._score_rows
            spans = list(X.spans(most_rows, BLOCK_NONZEROS))
        each: Any = prefetch_map if len(spans) > 1 else map
        for outputs in each(functools.partial(score, X), spans):
            if not (is_finite := np.isfinite(outputs.by_blend["model"]).all(axis=1)).all():
                row = outputs.rows.start + int(np.argmin(is_finite))
                raise InputError(f"row {row}: its values are too large for this model")
            yield outputs

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the model file, which later versions promise to read."""
        from rp_jax.pipeline import model_file

        return model_file.from_bytes, model_file.to_bytes(self)

    def _outputs(self, X: Any) -> np.ndarray:
        no_rows = np.zeros((0, self.task.outputs), np.float32)
        return np.concatenate([no_rows, *(block.by_blend["model"] for block in self.blocks(X))])

    def _as_rows(self, X: Any) -> Csr:
        if self.schema:
            return X if isinstance(X, Csr) else features.featurize_frame(X, self.schema)
        if is_frame(X) and not hasattr(X, "columns"):
            raise InputError("the model was trained on numbers, and these rows are text")
        rows, is_sparse = as_rows(X), isinstance(X, Csr) or scipy.sparse.issparse(X)
        width = None if isinstance(X, Csr) else np.shape(X)[1]
        if self.is_dense and not is_sparse and width != self.width:
            raise InputError(f"the rows have {width:,} columns, but training's had {self.width:,}")
        # An array counts from 0, and rows as wide as training's count as those did.
        if self.ensemble and not self.is_dense and (width is None or width != self.width):
            _check_index_base(rows, self.ensemble.vocabulary)
        return rows

    def _as_images(self, X: Any) -> np.ndarray:
        size = math.prod(self.shape)
        if isinstance(X, Csr) or scipy.sparse.issparse(X):
            rows = Csr.of(X)
            check_rows(rows, size)
            X = rows.to_scipy(size).toarray()
        if np.ma.is_masked(X):
            raise InputError("the images have masked pixels; fill them in first")
        X = Examples.of_images(np.asarray(X), np.zeros(len(X)), "X").X
        if X.shape[1:] not in (self.shape, (size, 1)):
            raise InputError(f"expected images of shape {self.shape}, got {X.shape[1:]}")
        return X.reshape(-1, *self.shape)

    @functools.cached_property
    def _run_network(self) -> Callable[[Any], np.ndarray]:
        if isinstance(self.architecture, ImageArchitecture):
            return Scorer(self.network, self.task.outputs)
        return network_function(self.network, self.task.outputs, self.shape[0])

    def _score_images(self, X: np.ndarray, rows: slice) -> Outputs:
        return Outputs(rows, {"model": self._run_network(X[rows])})

    def _score_rows(self, X: Csr, rows: slice) -> Outputs:
        X = X.between(rows.start, rows.stop)
        if self.ensemble is None:
            return Outputs(rows, {"model": self._run_network(X)})
        by_blend, count = self.ensemble.outputs(self.task, X, self._run_network)
        unseen = Unseen(X.n, X.nnz, count)
        if not self.schema:
            unseen.check_some_were_seen()
        elif count:
            unseen.by_column.update(new_categories(X, self.schema, self.ensemble.vocabulary))
        return Outputs(rows, by_blend, unseen)


class Classifier(Model):
    """A `Model` of classes, or of several yes/no labels."""

    @property
    def classes(self) -> np.ndarray:
        """The classes, or the labels' names, in the order of `predict_proba`'s columns."""
        task: Any = self.task
        return task.classes if isinstance(task, Classes) else np.array(task.names)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each row, or `[n, labels]` zeros and ones."""
        outputs = self._outputs(X)
        if isinstance(self.task, Classes):
            return self.classes[self.task.log_probabilities(outputs).argmax(axis=1)]
        return (outputs > 0).astype(int)

    def predict_proba(self, X: Any) -> np.ndarray:
        """`[n, classes]` or `[n, labels]` probabilities."""
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        outputs = self._outputs(X)
        if isinstance(self.task, Classes):
            return self.task.log_probabilities(outputs)
        return -np.logaddexp(0, -outputs.astype(float))


def make_model(task: Task, *fields: Any, **named: Any) -> Model:
    """A `Classifier` where the task allows, and else a plain `Model`."""
    return (Model if isinstance(task, Number) else Classifier)(task, *fields, **named)


def _check_index_base(X: Csr, vocabulary: Vocabulary) -> None:
    """Refuses rows whose ids count from 0 where training's counted from 1.

    The vocabulary lists frequent ids early. So the rows are taken to be shifted if training lacks
    their id 0, and their ids fit it better once 1 is added to them.
    """
    ids = X.trimmed().ids
    if not (ids == 0).any():
        return
    was_seen = vocabulary.numbers(np.arange(min(len(vocabulary), _FIRST_IDS) + 1)) >= 0
    if was_seen[0]:
        return

    def surprise(ids: np.ndarray) -> np.ndarray:
        ranks = vocabulary.numbers(ids)
        return np.log(np.where(ranks < 0, 100 * len(vocabulary), ranks) + 10.0)

    ids = np.minimum(ids.astype(np.int64), 2**63 - 2)
    gains = surprise(ids) - surprise(ids + 1)
    # If training lacks other small ids too, it may lack 0 by chance. Then the gain must be clear.
    noise = 0 if was_seen[1:].all() else 3 * np.linalg.norm(gains)
    if gains.sum() > noise:
        raise InputError(
            "these rows use id 0 and seem shifted by one: the training file counted from 1. Add 1 "
            "to every id, or read LIBSVM text with rp_jax.read_libsvm, which keeps ids as written"
        )
