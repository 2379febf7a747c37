"""The initialization paper's classifiers, which take whole images: a ResNet or a pretrained MLP."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
import scipy.sparse
import scipy.special
from flax import nnx

from rp_jax.auto import labels
from rp_jax.auto.architecture import Scorer
from rp_jax.auto.blend import Blend
from rp_jax.auto.members import Recipe, check_room, optimize
from rp_jax.auto.model import Predictor, Scores
from rp_jax.core.errors import InputError
from rp_jax.core.sparse import Csr, check_rows
from rp_jax.data.batching import Batches
from rp_jax.data.dataset import Dataset, Examples
from rp_jax.models.mlp import Network
from rp_jax.models.pixels import Pixels
from rp_jax.models.resnet import ResidualNetwork
from rp_jax.training.loop import History, Metrics


@dataclasses.dataclass(frozen=True)
class ImageArchitecture:
    """The fields are those of the config's `model`; see docs/configs.md."""

    kind: str
    hidden: tuple[int, ...]
    input_dropout: float
    hidden_dropout: float
    visible: str
    depth: int
    drop: float
    augment: bool
    dtype: str

    def build(self, shape: tuple[int, ...], classes: int, seed: int, init: Any = None) -> Any:
        """A fresh network. `init` is for the hidden layers or the convolutions."""
        rngs = nnx.Rngs(seed)
        if self.kind == "resnet":
            options: Any = {n: getattr(self, n) for n in ("depth", "drop", "augment", "dtype")}
            return ResidualNetwork(shape, classes, **options, kernel_init=init, rngs=rngs)
        return Network(
            Pixels(shape),
            (math.prod(shape), *self.hidden, classes),
            input_dropout=self.input_dropout,
            hidden_dropout=self.hidden_dropout,
            kernel_init=init,
            rngs=rngs,
        )


@dataclasses.dataclass(frozen=True, eq=False)
class ImageClassifier(Predictor):
    """Takes images of `shape` on the training images' scale, or each flattened to a row.

    Its probabilities are the network's own, without calibration.
    """

    classes: np.ndarray
    shape: tuple[int, ...]
    architecture: ImageArchitecture
    network: Any

    @property
    def blends(self) -> dict[str, Blend]:  # type: ignore[override]
        return {"model": Blend(np.ones(1), np.zeros(len(self.classes)))}

    def scores(self, X: Any) -> Scores:
        size = math.prod(self.shape)
        if isinstance(X, Csr) or scipy.sparse.issparse(X):
            check_rows(rows := Csr.of(X), size)
            X = rows.to_scipy(size).toarray()
        X = Examples.of_images(np.asarray(X), np.zeros(len(X)), "X").X
        if X.shape[1:] not in (self.shape, (size, 1)):
            raise InputError(f"expected images of shape {self.shape}, got {X.shape[1:]}")
        return Scores(self._scorer(X.reshape(-1, *self.shape))[None], 0)

    @functools.cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.network, len(self.classes))


def train(
    data: Dataset, architecture: ImageArchitecture, recipe: Recipe
) -> tuple[ImageClassifier, History, Examples]:
    """Also returns the validation images. The curve has the test error too, only to show."""
    x, y, name = data.train.X, data.train.y, data.train.name
    classes = labels.classes_of(data.train)
    indices = labels.class_indices(classes, y, name)
    held = data.validation
    if held is None:
        if not (folds := labels.validation_folds(indices, recipe.validation_share, 1, 0)):
            raise InputError(f"{name}: every class has a single image; validation needs two")
        held = Examples(x[folds[0]], y[folds[0]], name)
        x, indices = np.delete(x, folds[0], axis=0), np.delete(indices, folds[0])
    if architecture.kind == "resnet" and x.ndim != 4:
        raise InputError(f"{name}: a ResNet needs [n, height, width, channels], got {x.shape}")
    check_room(lambda: architecture.build(x.shape[1:], len(classes), 0), recipe)
    network = architecture.build(x.shape[1:], len(classes), recipe.seed, recipe.kernel_init)
    is_binary = architecture.kind == "dbn" and architecture.visible == "binary"
    pixels = network.pixels if architecture.kind == "resnet" else network.projection
    pixels.fit(x, centre=not is_binary)

    def measure(network: Any) -> Metrics:
        scorer, metrics = Scorer(network, len(classes)), {}
        for part, images in (("validation", held), ("test", data.test)):
            if images is not None:
                truth = labels.class_indices(classes, images.y, images.name)
                log_p = scipy.special.log_softmax(scorer.streaming(images.X).astype(float), axis=1)
                metrics[f"{part}_loss"] = -float(log_p[np.arange(len(truth)), truth].mean())
                metrics[f"{part}_error"] = float(np.mean(log_p.argmax(axis=1) != truth))
        return metrics

    weight = labels.row_weights(classes, indices, recipe.class_weights)
    batches = Batches(x, indices, weight, d=0, size=recipe.batch_size or 128, seed=recipe.seed)
    visible: Any = architecture.visible
    history = optimize(network, batches, recipe, measure, "Training", visible)
    return ImageClassifier(classes, x.shape[1:], architecture, network), history, held
