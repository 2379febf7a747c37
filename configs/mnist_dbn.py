"""MNIST with a pretrained 784-1000-1000-10 network on binary inputs, as in Figure 2.

python -m rp_jax.main --config=configs/mnist_dbn.py

It starts from small Gaussian weights; try --config.init.scheme=srht. The paper gives only a plot.
About 6 minutes on two cores.
These costs are estimates, not measurements.
"""

from ml_collections import ConfigDict

from rp_jax import paper_config


def get_config() -> ConfigDict:
    config = paper_config("dbn")
    config.data.name = "mnist"
    config.model.hidden = (1000, 1000)
    config.model.visible = "binary"
    config.pretrain.learning_rate = 0.01
    config.train.learning_rate = 0.05
    return config
