"""`rp-jax evaluate`."""

from json import dumps

from rp_jax.cli.models import open_model, read_for
from rp_jax.data.readers.opening import name_of
from rp_jax.pipeline.evaluation import as_text, evaluate


def run(workdir: str, files: list[str], json: bool, config: str) -> None:
    model = open_model(workdir, config)
    fields = evaluate(model, read_for(model, files, need_labels=True), name_of(files)).summary()
    if json:
        print(dumps(fields, indent=2))
    else:
        print(as_text(fields, "test"))
        print(f"{fields['unseen_id_share']:.1%} of the nonzeros have ids unseen in training.")
