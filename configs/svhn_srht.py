"""SVHN with a 152-layer ResNet, initialized by SRHT. With He's weights, 1.75% is published.

python -m rp_jax.main --config=configs/svhn_srht.py

--config.init.scheme=he is the reference. Its 234,000 steps need a GPU.
"""

from ml_collections import ConfigDict

from rp_jax import paper_config


def get_config() -> ConfigDict:
    config = paper_config("resnet")
    config.data.name = "svhn_cropped"
    config.init.scheme = "srht"
    config.model.depth = 152
    config.model.augment = False
    config.train.epochs = 50
    config.train.rate_drops = (0.6, 0.7)
    return config
