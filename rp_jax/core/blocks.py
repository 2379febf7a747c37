"""How much to work on at once, and the largest sizes that can be indexed."""

BLOCK = 1 << 22
"""Numbers in the largest temporary array that a step of work aims to make: 16 MB of float32."""

BLOCK_NONZEROS = 1 << 19
"""Nonzeros in a block of sparse rows. Each has an id, a value and some temporary space."""

CACHE_BLOCK = 1 << 18
"""Numbers that stay in one core's second-level cache."""
