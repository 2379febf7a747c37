"""`rp-jax evaluate`."""

from json import dumps

from rp_jax.cli.models import open_model, read_for
from rp_jax.data.readers.opening import name_of
from rp_jax.pipeline.evaluation import as_text, evaluate


def run(workdir: str, files: list[str], json: bool, config: str) -> None:
    model = open_model(workdir, config)
    evaluation = evaluate(model, read_for(model, files, need_labels=True), name_of(files))
    if json:
        print(dumps(evaluation.summary(), indent=2))
    else:
        print(as_text(evaluation.summary(), "test"))
        print(evaluation.unseen)
