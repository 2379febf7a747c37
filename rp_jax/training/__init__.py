"""The one training loop, with its optimizers and objectives."""
