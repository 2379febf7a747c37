"""Building a network with one XLA program, where plain construction compiles one for each array."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

Model = TypeVar("Model", bound=nnx.Module)


def build_at_once(build: Callable[..., Model], *arguments: Hashable, seed: int) -> Model:
    """`build(*arguments, rngs=nnx.Rngs(seed))`. Equal arguments share the program for any seed."""
    return nnx.merge(*_split_model(build, arguments, np.uint32(seed)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _split_model(build: Callable[..., Any], arguments: tuple[Any, ...], seed: jax.Array) -> Any:
    return nnx.split(build(*arguments, rngs=nnx.Rngs(jax.random.key(seed))))
