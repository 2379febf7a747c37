"""webspam with a fine-tuned linear Count Sketch layer: Table 4's best network, 0.25% in the paper.

python -m rp_jax.main --config=configs/webspam_countsketch.py

About 2 minutes an epoch on two cores, and up to 26 GB of disk; see docs/scaling.md.
"""

from ml_collections import ConfigDict

from rp_jax import paper_config


def get_config() -> ConfigDict:
    config = paper_config()
    config.data.name = "webspam"
    config.projection.update_share = 0.5
    config.projection.init_scale = 0.01
    config.projection.learning_rate = 0.01
    return config
