"""`rp-jax evaluate`."""

from json import dumps

from rp_jax.classifier.evaluation import evaluate, table
from rp_jax.data.files import gathered, stream
from rp_jax.terminal import aligned
from rp_jax.workdir import load


def run(workdir: str, file: str, json: bool) -> None:
    evaluation = evaluate(load(workdir), gathered(stream(file, need_labels=True)), file)
    summary = evaluation.summary("test")
    if json:
        print(dumps(summary | {"unseen_id_share": evaluation.unseen_share}, indent=2))
    else:
        print(f"On {len(evaluation.y):,} rows:\n{aligned(table(summary, 'test'))}")
        print(f"{evaluation.unseen_share:.1%} of the nonzeros have ids unseen in training.")
