"""`python -m rp_jax.cli`."""

from rp_jax.cli import main

main()
