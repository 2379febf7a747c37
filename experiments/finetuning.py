"""The rate and L2 cost of a fine-tuned Li layer on the synthetic data, chosen on validation rows.

The fixed layer is trained beside them, with and without the pretraining that only it gets.
"""

import itertools

from experiments.common import Experiment, main, training
from experiments.networks import cell, network
from experiments.tables import Results, markdown, percent
from rp_jax.pipeline.config import updated

GRID = list(itertools.product((1.0, 8.0, 32.0), (0.0, 1e-4, 1e-3)))
"""Values of `projection.learning_rate` and `projection.l2`."""

_FIXED, _UNPRETRAINED = "synthetic-li-fixed", "synthetic-li-fixed-unpretrained"


def _name(rate: float, l2: float) -> str:
    return f"synthetic-li-linear-rate{rate:g}-cost{l2:g}"


def table(results: Results) -> str:
    tuned = {_name(rate, l2): f"Fine-tuned, rate {rate:g}, L2 cost {l2:g}" for rate, l2 in GRID}
    titles = {_FIXED: "Fixed, pretrained", _UNPRETRAINED: "Fixed, not pretrained"} | tuned
    losses = {name: r["validation_loss"] for name, r in results.items() if "validation_loss" in r}
    chosen = min((name for name in tuned if name in losses), key=losses.__getitem__, default=None)
    rows = [["Li's layer", "Validation loss", "Test error (%)"]]
    for name, title in titles.items():
        loss = f"{losses[name]:.4f}" if name in losses else ""
        rows.append([f"**{title}**" if name == chosen else title, loss, percent(results.get(name))])
    return markdown(rows)


def finetuning(experiment: Experiment) -> None:
    unpretrained = updated(network(experiment, "synthetic", "li"), {"pretrain.epochs": 0})
    cells = [cell(experiment, "synthetic", "li"), training(_UNPRETRAINED, unpretrained)]
    base = network(experiment, "synthetic", "li", "linear")
    for rate, l2 in GRID:
        config = updated(base, {"projection.learning_rate": rate, "projection.l2": l2})
        cells.append(training(_name(rate, l2), config))
    experiment.write_text("finetuning", table(experiment.run(cells)))


if __name__ == "__main__":
    main(finetuning)
