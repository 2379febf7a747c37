"""The members that stand beside a network, and how all their outputs are combined."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rp_jax.auto import svm
from rp_jax.auto.blend import Blend
from rp_jax.auto.label_counts import LabelCounts
from rp_jax.auto.linear import Linear
from rp_jax.auto.weighting import Weighting
from rp_jax.core.sparse import Csr
from rp_jax.data.ids import Vocabulary
from rp_jax.models.architectures import DenseArchitecture
from rp_jax.training.scoring import Scorer
from rp_jax.training.tasks import Task


class CountModel(NamedTuple):
    """Label counts, and the network that reads them."""

    counts: LabelCounts
    architecture: DenseArchitecture
    network: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Ensemble:
    """Its members are the network, then the linear models, and then any `count_model`.

    Attributes:
        vocabulary: The ids that training saw.
        weightings: By name, those that the members use.
        network_input: The name of the network's weighting, or "raw" for rows as they are written.
        linear: The linear models.
        blends: "model" is the one that predicts, and without it the network does. "network" is the
            network alone, and "baseline" the linear model that was best on validation rows.
        skip: What the network's skip connection makes of the first linear model's scores.
        count_model: For tables of ids.
    """

    vocabulary: Vocabulary
    weightings: dict[str, Weighting]
    network_input: str
    linear: list[Linear]
    blends: dict[str, Blend]
    skip: Blend | None = None
    count_model: CountModel | None = None

    def outputs(
        self, task: Task, X: Csr, network: Callable[[Csr], np.ndarray]
    ) -> tuple[dict[str, np.ndarray], int]:
        """Each blend's `[n, outputs]`, and how many nonzeros had ids that training never saw."""
        known = self.vocabulary.encode(X)
        inputs = {"raw": X} | {name: weigh(known) for name, weigh in self.weightings.items()}
        scores = [network(inputs[self.network_input])]
        scores += [svm.scores(inputs[member.weighting], member.w) for member in self.linear]
        if self.skip:
            scores[0] = scores[0] + self.skip(scores[1][None])
        if self.count_model:
            scores.append(self._count_scorer(self.count_model.counts.describe(task, known)))
        stacked = np.stack(scores)
        blended = {name: blend(stacked) for name, blend in self.blends.items()}
        return {"model": scores[0]} | blended, X.nnz - known.nnz

    @functools.cached_property
    def _count_scorer(self) -> Scorer:
        assert self.count_model is not None
        return Scorer(self.count_model.network, len(self.count_model.counts.base_rate))
