"""The paper's synthetic data with a million features, cut down to about a minute. Needs no network.

python -m rp_jax.main --config=configs/demo.py

It has a tenth of the paper's rows and hidden layers a twelfth as wide.
"""

from ml_collections import ConfigDict

from rp_jax import paper_config


def get_config() -> ConfigDict:
    config = paper_config()
    config.data.name = "synthetic"
    config.synthetic.rows = 125_000
    config.synthetic.density = 1e-4
    config.projection.init_scale = 0.001
    config.projection.learning_rate = 0.0005
    config.model.hidden = (250, 250)
    config.model.hidden_dropout = 0.1
    config.train.epochs = 5
    return config
