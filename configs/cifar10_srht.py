"""CIFAR-10 with a 110-layer ResNet, initialized by SRHT. With He's weights, 5.25% is published.

python -m rp_jax.main --config=configs/cifar10_srht.py

--config.init.scheme=he is the reference. Its 175,000 steps need a GPU.
"""

from ml_collections import ConfigDict

from rp_jax import paper_config


def get_config() -> ConfigDict:
    config = paper_config("resnet")
    config.data.name = "cifar10"
    config.init.scheme = "srht"
    return config
