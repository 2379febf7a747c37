"""Random projection matrices as initial weights (Wójcik and Kurdziel, 2017).

Each function returns `init(key, shape, dtype)`, as those of `jax.nn.initializers` do. A kernel with
fan-in n is a projection from n dimensions to one for each output unit, scaled to He's √(2/n).
"""

from typing import Unpack

from rp_jax.core.errors import InputError, check_count
from rp_jax.initializers.initializer import Initializer, Options
from rp_jax.projections.schemes import Scheme, resolve_scheme

__all__ = ["achlioptas", "count_sketch", "from_scheme", "gaussian", "li", "sparse_jl", "srht"]


def gaussian(**options: Unpack[Options]) -> Initializer:
    """Normal weights: He's initialization, but untruncated and with exactly its spread."""
    return Initializer("gaussian", **options)


def achlioptas(**options: Unpack[Options]) -> Initializer:
    """Weights of one size, of which two thirds are zero."""
    return Initializer("achlioptas", **options)


def li(**options: Unpack[Options]) -> Initializer:
    """Weights of one size, of which a share 1/√n is nonzero."""
    return Initializer("li", **options)


def srht(*, examples: int = 50_000, **options: Unpack[Options]) -> Initializer:
    """The paper's best. P has density q = log²N / n, at most 1, for N training `examples`."""
    return Initializer("srht", check_count("examples", examples, least=2, most=2**63), **options)


def count_sketch(*, gamma: float | None = None, **options: Unpack[Options]) -> Initializer:
    """One nonzero for each input: ±`gamma` as in the paper, or else scaled like the others."""
    return Initializer("count_sketch", gamma=gamma, **options)


def sparse_jl(*, nonzeros: int = 4, **options: Unpack[Options]) -> Initializer:
    """Weights of one size: each input feeds `nonzeros` units, or all if there are fewer."""
    return Initializer("sparse_jl", nonzeros=check_count("nonzeros", nonzeros, most=255), **options)


def from_scheme(scheme: Scheme | str, **options: Unpack[Options]) -> Initializer:
    """The matrix of any `scheme(key, d, k)`, such as a subclass of `Projection` of your own."""
    if unknown := sorted(options.keys() - Options.__annotations__.keys()):
        raise InputError(
            f"an initializer has no option {unknown[0]}; "
            f"bind a scheme's own with functools.partial(scheme, {unknown[0]}=...)"
        )
    return Initializer(resolve_scheme(scheme), **options)
