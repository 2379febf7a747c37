"""What happens to images on the device before a network sees them."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from rp_jax.core import hashing
from rp_jax.layers import Fixed

_SHIFT = 4


class Pixels(nnx.Module):
    """Takes `[n, *shape]` images as stored to float32 on a common scale. Call `fit` once."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.mean = Fixed(jnp.zeros(shape, jnp.float32))
        self.spread = Fixed(jnp.ones((), jnp.float32))

    def __call__(self, x: Array) -> Array:
        return (x.astype(jnp.float32) - self.mean[...][None]) / self.spread[...]

    def fit(self, images: np.ndarray, *, centre: bool) -> None:
        """Subtracts the mean image and divides by one standard deviation, or scales to [0, 1]."""
        spread = images.max()
        if centre:
            mean = images.mean(axis=0, dtype=np.float64)
            blocks = np.array_split(images, 1 + images.size // 2**22)
            spread = np.sqrt(sum(np.square(block - mean).sum() for block in blocks) / images.size)
            self.mean[...] = jnp.asarray(mean, jnp.float32)
        self.spread[...] = jnp.float32(spread or 1)


def augmented(x: Array, seed: Array) -> Array:
    """Each of `[n, height, width, channels]` shifted by up to four pixels, and half mirrored."""
    words = hashing.bits(
        hashing.keys_of(seed, jnp.arange(len(x))[:, None]), jnp.uint32([[0, 1, 2]])
    )
    corners = hashing.below(words[:, :2], jnp.uint32(2 * _SHIFT + 1)).astype(jnp.int32)
    padded = jnp.pad(x, ((0, 0), (_SHIFT, _SHIFT), (_SHIFT, _SHIFT), (0, 0)))

    def crop(image: Array, corner: Array) -> Array:
        return jax.lax.dynamic_slice(image, (corner[0], corner[1], jnp.int32(0)), x.shape[1:])

    x = jax.vmap(crop)(padded, corners)
    return jnp.where(words[:, 2, None, None, None] & 1, x[:, :, ::-1], x)
