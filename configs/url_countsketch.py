"""url with a fine-tuned linear Count Sketch layer: Table 4's best network, 0.75% in the paper.

python -m rp_jax.main --config=configs/url_countsketch.py

About 7 minutes an epoch on two cores, and 7 GB of disk. docs/scaling.md has the measurements.
"""

from ml_collections import ConfigDict

from rp_jax import paper_config


def get_config() -> ConfigDict:
    config = paper_config()
    config.data.name = "url"
    config.projection.scheme = "count_sketch"
    config.projection.dim = 1000
    config.projection.mode = "finetuned"
    config.projection.update_share = 0.5
    config.projection.init_scale = 0.001
    config.projection.learning_rate = 0.0005
    config.model.hidden = (3000, 3000)
    config.train.epochs = 50
    return config
