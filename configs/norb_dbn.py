"""Jittered-Cluttered NORB with a pretrained 2048-4000-2000-6 network on Gaussian inputs (Figure 2).

python -m rp_jax.main --config=configs/norb_dbn.py

It starts from small Gaussian weights; try --config.init.scheme=srht. The paper gives only a plot.
The images are 8 GB unpacked. An epoch takes about 2 minutes on two cores.
These costs are estimates, not measurements.
"""

from ml_collections import ConfigDict

from rp_jax import paper_config


def get_config() -> ConfigDict:
    config = paper_config("dbn")
    config.data.name = "norb"
    config.model.hidden = (4000, 2000)
    config.pretrain.learning_rate = 0.0002
    return config
