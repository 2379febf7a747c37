"""What pretraining gains: test error (%) of a fixed layer's network with and without it."""

from experiments.common import Study, main, percent, training
from experiments.networks import network
from rp_jax.pipeline.config import updated

CASES = {"mnist": ("achlioptas", range(3)), "synthetic": ("count_sketch", range(1))}
"""A scheme and seeds for each data set."""


def pretraining(study: Study) -> None:
    rows = {}
    for data, (scheme, seeds) in CASES.items():
        for seed in seeds:
            config = updated(network(study, data, scheme), {"seed": seed})
            name = f"{data}-{scheme}-fixed" + (f"-seed{seed}" if seed else "")  # 0 is the tables'
            plain = updated(config, {"pretrain.epochs": 0, "linear": "off"})
            rows[f"{data}, {scheme}, seed {seed}"] = (
                training(name, config),
                training(f"{name}-unpretrained", plain),
            )
    results = study.run(cell for pair in rows.values() for cell in pair)
    table = [[title, *(percent(results.get(c.name)) for c in pair)] for title, pair in rows.items()]
    study.write_table("pretraining", [["Error (%)", "Pretrained", "From He's weights"], *table])


if __name__ == "__main__":
    main(pretraining)
