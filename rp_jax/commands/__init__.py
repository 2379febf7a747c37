"""One module for each `rp-jax` command, so that a command imports only what it uses."""
