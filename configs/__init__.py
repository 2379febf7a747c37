"""The configs that ship with rp_jax. Each file has a `get_config()`."""
