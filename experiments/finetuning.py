"""How a fine-tuned Li layer on the synthetic data depends on its rate, the L2 cost and dropout."""

from experiments.common import Experiment, main, training
from experiments.networks import network
from experiments.tables import Results, markdown, percent
from rp_jax.pipeline.config import updated

_FIELDS = {
    "projection.learning_rate": "The layer's rate",
    "train.l2": "L2 cost",
    "model.hidden_dropout": "Dropout",
}

FACTORS = [
    (1 / 4, 1 / 50, 2),
    (1 / 4, 1 / 50, 0),
    (1 / 4, 1, 2),
    *((rate, l2, 1) for l2 in (1 / 2, 1, 2) for rate in (1 / 4, 1, 4)),
]
"""What each run multiplies those fields by. The first three show the harm that dropout can do."""


def _name(factors: tuple[float, ...]) -> str:
    return "synthetic-li-linear-rate{:g}-cost{:g}-dropout{:g}".format(*factors)


def table(results: Results) -> str:
    """The lowest validation loss is in bold."""
    runs = [results[_name(factors)] for factors in FACTORS if _name(factors) in results]
    losses = [run["validation_loss"] for run in runs if not run.get("diverged")]
    rows = [[*_FIELDS.values(), "Validation loss", "Test error (%)"]]
    for run in runs:
        loss = run.get("validation_loss")
        text = "" if loss is None else f"**{loss:.4f}**" if loss == min(losses) else f"{loss:.4f}"
        rows.append([*(f"{run['settings'][field]:g}" for field in _FIELDS), text, percent(run)])
    return markdown(rows)


def finetuning(experiment: Experiment) -> None:
    base, cells = network(experiment, "synthetic", "li", "linear"), {}
    for factors in FACTORS:
        changes = {field: base[field] * x for field, x in zip(_FIELDS, factors, strict=True)}
        cells[_name(factors)] = training(_name(factors), updated(base, changes))
    results = experiment.run(cells.values())
    described = {name: run | {"settings": cells[name].settings} for name, run in results.items()}
    experiment.write_text("finetuning", table(described))


if __name__ == "__main__":
    main(finetuning)
