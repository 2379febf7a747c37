"""The initialization paper's main claim at a size that suits one GPU.

Ten seeds each of He, SRHT and Count Sketch train the paper's ResNet on all of CIFAR-10, with its
schedule compressed to a few epochs. A cell is one seed, whose three runs train side by side.
The reduced preset takes the small ResNet and the images of `experiments.initialization`.
"""

import functools
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from experiments.common import Experiment, main, settings_of
from experiments.initialization import GAMMA_SEED, GAMMAS, config_of, result_of, with_images
from experiments.tables import Results, markdown, mean_with_interval
from rp_jax.core.errors import DivergedError, InputError
from rp_jax.pipeline.config import updated
from rp_jax.pipeline.side_by_side import run_side_by_side
from rp_jax.study import Outcome
from rp_jax.sweep import Cell, Result, sweep

SEEDS = range(10)
INITIALIZERS = {"he": "He", "srht": "SRHT", "count_sketch": "Count Sketch"}
SHORTER = {"train.epochs": 20, "model.dtype": "bfloat16"}


def _name(seed: int) -> str:
    return f"resnets/seed{seed}"


def _side_by_side(configs: Sequence[ConfigDict], workdir: Path) -> list[Result]:
    """Each run's result, which is empty if it diverged."""
    runs = zip(configs, run_side_by_side(configs, workdir), strict=True)
    return [result_of(config, folder) if folder else {} for config, folder in runs]


def _try_gammas(config: ConfigDict, workdir: Path) -> Result:
    """The validation error for each size of Count Sketch's weights that does not diverge."""
    runs = _side_by_side([updated(config, {"init.gamma": gamma}) for gamma in GAMMAS], workdir)
    if not any(runs):
        raise DivergedError
    return {str(run["gamma"]): run["validation_error"] for run in runs if run}


def _gamma_trials(config: ConfigDict, root: Path) -> Result:
    """All seeds share these runs. A process waits for them if another has begun them."""
    config = updated(config, {"init.scheme": "count_sketch", "seed": GAMMA_SEED})
    cell = Cell("resnets/gamma", settings_of(config), functools.partial(_try_gammas, config))
    trials = sweep([cell], root, wait=True).get(cell.name)
    if not trials or trials.get("diverged"):
        raise InputError("the runs that choose γ failed")
    return trials


def _train_seed(experiment: Experiment, config: ConfigDict, workdir: Path) -> Result:
    config = with_images(experiment, "cifar10", config)
    trials = _gamma_trials(config, experiment.root)
    gammas = {"count_sketch": float(min(trials, key=trials.__getitem__))}
    configs = [
        updated(config, {"init.scheme": name, "init.gamma": gammas.get(name, 0.0)})
        for name in INITIALIZERS
    ]
    runs = dict(zip(INITIALIZERS, _side_by_side(configs, workdir), strict=True))
    return runs | {"validation_error_by_gamma": trials}


def _cell(experiment: Experiment, seed: int) -> Cell:
    shorter = {} if experiment.is_reduced else SHORTER
    config = updated(config_of(experiment, "cifar10"), shorter | {"seed": seed})
    train = functools.partial(_train_seed, experiment, config)
    return Cell(_name(seed), settings_of(config), train)


def outcome(results: Results) -> Outcome:
    """A run's score is its mean test error over the last fifth of the epochs, as in the paper."""
    seeds = [results[_name(seed)] for seed in SEEDS]
    curves = {name: [seed[name].get("curve") for seed in seeds] for name in INITIALIZERS}
    epochs = max(len(curve or []) for curve in curves["he"])
    return Outcome(curves, last=max(epochs // 5, 1))


def table(results: Results) -> str:
    """Means over the seeds. A difference compares the runs that have the same seed."""
    study = outcome(results)
    rows = [["Initializer", "Test error (%)", "Difference from He"]]
    for name, title in INITIALIZERS.items():
        errors = 100 * study.scores(name)
        difference = mean_with_interval(errors - 100 * study.scores("he")) if name != "he" else ""
        rows.append([title, mean_with_interval(errors), difference])
    return markdown(rows)


def resnets(experiment: Experiment) -> None:
    results = experiment.run(_cell(experiment, seed) for seed in SEEDS)
    if len(results) < len(SEEDS):
        print(f"{len(results)} of {len(SEEDS)} seeds have finished; the table needs them all")
        return
    experiment.write_figure("resnets", outcome(results).figure())
    experiment.write_text("resnets", f"{table(results)}\n\n{outcome(results)}")


if __name__ == "__main__":
    main(resnets)
