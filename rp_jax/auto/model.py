"""A trained classifier."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from rp_jax.auto import svm
from rp_jax.auto.architecture import Architecture, Scorer
from rp_jax.auto.blend import Blend
from rp_jax.auto.weighting import Weighting
from rp_jax.core.sparse import Csr
from rp_jax.cpu.runtime import prefetch_map
from rp_jax.cpu.selection import keep_entries
from rp_jax.data.files import as_rows
from rp_jax.data.ids import Vocabulary
from rp_jax.models.mlp import Network

_ROWS_AT_ONCE, _NONZEROS_AT_ONCE = 1 << 13, 1 << 19


class Linear(NamedTuple):
    """A linear SVM on the rows that the weighting called `weighting` gives."""

    weighting: str
    C: float
    w: np.ndarray


class Scores(NamedTuple):
    """Each member's `[members, n, columns]` scores, and how many nonzeros had unseen ids."""

    values: np.ndarray
    unseen: int


class Predictor:
    """What every trained model can do. Subclasses are dataclasses."""

    classes: np.ndarray
    blends: dict[str, Blend]

    def scores(self, X: Any) -> Scores:
        """What the blends take."""
        raise NotImplementedError

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each row."""
        return self.classes[self.predict_log_proba(X).argmax(axis=1)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """`[n, classes]` probabilities."""
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        return self.blends["model"].log_probabilities(self.scores(X).values)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True, eq=False)
class Classifier(Predictor):
    """A random projection network, the linear models beside it, and how to combine them.

    `X` is a SciPy sparse matrix or a `[n, d]` array whose columns are the training file's ids. It
    may be wider or narrower than that file. Probabilities are calibrated on validation rows.

    Attributes:
        classes: The labels, in the order of `predict_proba`'s columns.
        vocabulary: The ids that training saw.
        weightings: By name, those that the members use.
        architecture: What `network` was built from.
        network: The Flax module. It is member 0.
        network_input: The name of its weighting, or "raw" if it takes ids and values as they are.
        linear: The other members.
        blends: "model" is the one that predicts. "network" is member 0 alone if the model is
            more than that, and "baseline" the linear member that was best on validation rows.
    """

    classes: np.ndarray
    vocabulary: Vocabulary
    weightings: dict[str, Weighting]
    architecture: Architecture
    network: Network
    network_input: str
    linear: list[Linear]
    blends: dict[str, Blend]

    def scores(self, X: Any) -> Scores:
        X = as_rows(X)
        parts = [X.between(s.start, s.stop) for s in X.spans(_ROWS_AT_ONCE, _NONZEROS_AT_ONCE)]
        scores = prefetch_map(self._scores, parts) if len(parts) > 1 else [self._scores(X)]
        values, unseen = zip(*scores, strict=True)
        return Scores(np.concatenate(values, axis=1), sum(unseen))

    @property
    def d(self) -> int:
        """The width of the network's input."""
        return self.network.projection.projection.get_value().d  # type: ignore[union-attr]

    @functools.cached_property
    def _scorer(self) -> Scorer:
        return Scorer.of(self.network)

    def _scores(self, X: Csr) -> Scores:
        known = self.vocabulary.encode(X)
        views = {name: weighting(known) for name, weighting in self.weightings.items()}
        if self.network_input == "raw":
            views["raw"] = keep_entries(X, X.trimmed().ids < self.d)
        members = [self._scorer(self.network.prepare(views[self.network_input]))]
        members += [svm.scores(views[member.weighting], member.w) for member in self.linear]
        return Scores(np.stack(members), X.nnz - known.nnz)
