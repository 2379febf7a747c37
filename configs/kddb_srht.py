"""KDD2010-b with a fixed SRHT layer and pretraining: Table 3's best, 10.49% in the paper.

python -m rp_jax.main --config=configs/kddb_srht.py

An estimated hour an epoch on two cores. The projected rows are kept if the disk has room for their
77 GB, and else made for each batch. docs/scaling.md has the measurements.
"""

from ml_collections import ConfigDict

from rp_jax import paper_config


def get_config() -> ConfigDict:
    config = paper_config()
    config.data.name = "kddb"
    config.projection.scheme = "srht"
    config.projection.mode = "fixed"
    config.pretrain.epochs = 1
    config.train.epochs = 20
    config.train.momentum_epochs = 2
    config.train.decay = 0.85
    config.train.validation_share = 0.02
    return config
