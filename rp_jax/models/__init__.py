"""The papers' networks, as ordinary NNX modules: call them as `model(x)`, or pass them to `fit`."""

from rp_jax.models.standalone import MLP, RBM, ResNet

__all__ = ["MLP", "RBM", "ResNet"]
