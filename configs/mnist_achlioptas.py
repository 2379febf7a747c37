"""MNIST with a fixed Achlioptas layer and pretraining: Table 3's best, 0.94% in the paper.

python -m rp_jax.main --config=configs/mnist_achlioptas.py

Add --config.data.path=mnist.npz to use a local copy. About 8 minutes on two cores.
With Count Sketch as the scheme, lower train.learning_rate to 0.06.
"""

from ml_collections import ConfigDict

from rp_jax import paper_config


def get_config() -> ConfigDict:
    config = paper_config()
    config.data.name = "mnist"
    config.linear = "off"
    config.projection.scheme = "achlioptas"
    config.projection.dim = 400
    config.projection.mode = "fixed"
    config.model.hidden = (1000, 1000)
    config.model.input_dropout = 0.4
    config.model.hidden_dropout = 0.25
    config.pretrain.epochs = 60
    config.train.epochs = 200
    config.train.batch_size = 256
    config.train.learning_rate = 0.14
    config.train.decay = 0.977
    config.train.l2 = 2e-5
    config.train.patience = 0
    config.train.validation_share = 0.02
    return config
