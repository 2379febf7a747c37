"""KDD2010-a with a fixed SRHT layer and pretraining: Table 3's best, 10.86% in the paper.

python -m rp_jax.main --config=configs/kdda_srht.py

An estimated 25 minutes an epoch on two cores. The projected rows are kept if the disk has room for
their 34 GB, and else made for each batch.
"""

from ml_collections import ConfigDict

from rp_jax import paper_config


def get_config() -> ConfigDict:
    config = paper_config()
    config.data.name = "kdda"
    config.projection.scheme = "srht"
    config.projection.mode = "fixed"
    config.pretrain.epochs = 1
    config.train.epochs = 20
    config.train.momentum_epochs = 2
    config.train.decay = 0.85
    config.train.validation_share = 0.02
    return config
