"""Runs a config: python -m rp_jax.main --config=configs/NAME.py [--config.FIELD=VALUE ...]"""

from rp_jax.cli import run_config

if __name__ == "__main__":
    run_config()
