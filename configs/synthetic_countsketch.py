"""The synthetic data (ρ = 1e-5, ψ = 0.2) with a fixed Count Sketch layer: 20.42% in Table 4.

python -m rp_jax.main --config=configs/synthetic_countsketch.py

The noise, which the paper does not give, was set so that this run lands near that figure.
Without pretraining, or with a fine-tuned layer, the network needs a train.l2 of about 2.5e-3.
Needs no network. An estimated 15 minutes an epoch on one core.
"""

from ml_collections import ConfigDict

from rp_jax import paper_config


def get_config() -> ConfigDict:
    config = paper_config()
    config.data.name = "synthetic"
    config.projection.mode = "fixed"
    config.model.hidden_dropout = 0.4
    config.pretrain.epochs = 1
    config.train.epochs = 7
    config.train.batch_size = 256
    config.train.learning_rate = 0.03
    config.train.decay = 0.7
    config.train.momentum_epochs = 1
    config.train.l2 = 2e-4
    config.train.validation_share = 0.05
    return config
