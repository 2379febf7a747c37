"""The ResNet with stochastic depth of Huang et al. (2016), as in the initialization paper."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from rp_jax.core import hashing
from rp_jax.core.errors import InputError
from rp_jax.models.convolution import convolve
from rp_jax.models.mlp import Normal
from rp_jax.models.pixels import Pixels, augmented

WIDTHS = 16, 32, 64


def _kept_for_backward() -> Any:
    """What a block keeps for its gradient; the rest is computed again.

    A CPU keeps nothing, because convolving again costs it less than mapping fresh memory.
    """
    names = () if jax.default_backend() == "cpu" else ("convolved",)
    return jax.checkpoint_policies.save_only_these_names(*names)


class ConvNorm(nnx.Module):
    """A 3×3 convolution, then BatchNorm, which would cancel any bias."""

    def __init__(
        self, inputs: int, width: int, stride: int, *, kernel_init: Any, dtype: Any, rngs: nnx.Rngs
    ) -> None:
        self.conv = nnx.Conv(
            inputs,
            width,
            (3, 3),
            stride,
            padding=1,
            use_bias=False,
            kernel_init=kernel_init,
            conv_general_dilated=convolve,
            dtype=dtype,
            rngs=rngs,
        )
        self.norm = nnx.BatchNorm(
            width, momentum=0.9, scale_init=_scale_init, dtype=dtype, rngs=rngs
        )

    def __call__(self, x: Array, training: bool) -> Array:
        return self.norm(
            checkpoint_name(self.conv(x), "convolved"), use_running_average=not training
        )


def _scale_init(key: Array, shape: Any, dtype: Any = jnp.float32) -> Array:
    """Uniform on [0, 1), as Torch starts BatchNorm's scale."""
    return jax.random.uniform(key, shape, dtype)


def _head_init(key: Array, shape: Any, dtype: Any = jnp.float32) -> Array:
    """Uniform within ±1/√fan-in, as Torch starts a linear layer's weights and bias."""
    bound = WIDTHS[-1] ** -0.5
    return jax.random.uniform(key, shape, dtype, -bound, bound)


class ResidualBlock(nnx.Module):
    """ReLU(shortcut + branch). One that widens also halves the image."""

    def __init__(self, inputs: int, width: int, **options: Any) -> None:
        self.stride, self.extra = 1 if inputs == width else 2, width - inputs
        self.first = ConvNorm(inputs, width, self.stride, **options)
        self.second = ConvNorm(width, width, 1, **options)

    def __call__(self, x: Array, survival: Array, survives: Array | None) -> Array:
        """Training passes `survives`. A dropped branch is not run, and so keeps its statistics."""
        shortcut = x[:, :: self.stride, :: self.stride]
        shortcut = jnp.pad(shortcut, ((0, 0), (0, 0), (0, 0), (0, self.extra)))
        if survives is None:
            return nnx.relu(shortcut + survival.astype(x.dtype) * self._branch(x, training=False))
        graph, statistics, *rest = nnx.split(self, nnx.BatchStat, ...)

        @functools.partial(jax.checkpoint, policy=_kept_for_backward(), prevent_cse=False)
        def run_branch(statistics: Any) -> tuple[Array, Any]:
            block = nnx.merge(graph, statistics, *rest, copy=True)
            y = nnx.relu(shortcut + block._branch(x, training=True))
            return y, nnx.state(block, nnx.BatchStat)

        # The shortcut has been through a ReLU already.
        y, statistics = lax.cond(survives, run_branch, lambda same: (shortcut, same), statistics)
        nnx.update(self, statistics)
        return y

    def _branch(self, x: Array, *, training: bool) -> Array:
        return self.second(nnx.relu(self.first(x, training)), training)


class BlockGroup(nnx.Module):
    """`count` blocks of one width. All but the first are stacked, so they compile as one."""

    def __init__(
        self, inputs: int, width: int, count: int, *, rngs: nnx.Rngs, **options: Any
    ) -> None:
        self.first = ResidualBlock(inputs, width, rngs=rngs, **options)
        stack = nnx.vmap(lambda key: ResidualBlock(width, width, rngs=nnx.Rngs(key), **options))
        keys = jax.random.split(rngs.params(), count - 1)
        self.others = nnx.data(stack(keys) if count > 1 else None)

    def __call__(self, x: Array, survival: Array, survives: Array | None) -> Array:
        draws = survival, survives
        x = self.first(x, *jax.tree.map(lambda a: a[0], draws))
        if self.others is None:
            return x
        graph, state = nnx.split(self.others)

        def step(x: Array, inputs: Any) -> tuple[Array, Any]:
            block = nnx.merge(graph, inputs[0], copy=True)
            return block(x, *inputs[1]), nnx.state(block, nnx.BatchStat)

        x, statistics = lax.scan(step, x, (state, jax.tree.map(lambda a: a[1:], draws)))
        nnx.update(self.others, statistics)
        return x


class ResidualNetwork(nnx.Module):
    """Logits from `[n, height, width, channels]` images as stored. Fit `pixels` before training.

    Args:
        shape: Of one image.
        classes: The number of logits.
        depth: 6N + 2 layers, for N blocks in each of the three groups.
        drop: Block l of L is dropped with probability `drop` · l/L, once for a whole batch.
        augment: Whether training shifts and mirrors the images.
        kernel_init: For the convolutions. He's by default.
        dtype: To compute in. Weights and statistics stay float32.
        rngs: For the initial weights.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        classes: int,
        *,
        depth: int = 110,
        drop: float = 0.5,
        augment: bool = False,
        kernel_init: Any = None,
        dtype: Any = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        if depth < 8 or depth % 6 != 2:
            raise InputError(f"a ResNet's depth must be 6N + 2, such as 8, 14 or 110; got {depth}")
        options = {"kernel_init": kernel_init or Normal(), "dtype": dtype, "rngs": rngs}
        self.count, self.drop, self.augment = depth // 6, drop, augment
        self.pixels = Pixels(shape)
        self.stem = ConvNorm(shape[-1], WIDTHS[0], 1, **options)
        group = functools.partial(BlockGroup, count=self.count, **options)
        self.groups = nnx.List(map(group, (WIDTHS[0], *WIDTHS[:-1]), WIDTHS))
        self.head = nnx.Linear(
            WIDTHS[-1], classes, kernel_init=_head_init, bias_init=_head_init, rngs=rngs
        )

    def survival(self) -> np.ndarray:
        """`[groups, count]` probabilities."""
        place = np.arange(1, 3 * self.count + 1, dtype=np.float32).reshape(3, self.count)
        return 1 - self.drop * place / place.size

    def survivors(self, seed: Array) -> Array:
        """Which blocks run in the step with this seed."""
        return hashing.bernoulli(hashing.fold_in(seed, 0), self.survival(), (3, self.count))

    def __call__(self, images: Array, seed: Array | None = None) -> Array:
        """Training passes a `hashing` seed, for the augmentation and the dropped blocks."""
        x = self.pixels(images)
        if seed is not None and self.augment:
            x = augmented(x, hashing.fold_in(seed, 1))
        x = nnx.relu(self.stem(x, training=seed is not None))
        survivors = [None] * 3 if seed is None else self.survivors(seed)
        for group, survival, survives in zip(self.groups, self.survival(), survivors, strict=True):
            x = group(x, jnp.asarray(survival), survives)
        return self.head(x.mean(axis=(1, 2), dtype=jnp.float32))
