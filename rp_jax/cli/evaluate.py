"""`rp-jax evaluate`."""

from json import dumps

from rp_jax.auto.evaluation import evaluate, table
from rp_jax.data.files import merge_small_blocks, stream
from rp_jax.pipeline.workdir import load
from rp_jax.system.terminal import format_table


def run(workdir: str, file: str, json: bool) -> None:
    evaluation = evaluate(load(workdir), merge_small_blocks(stream(file, need_labels=True)), file)
    summary = evaluation.summary("test")
    if json:
        print(dumps(summary | {"unseen_id_share": evaluation.unseen_share}, indent=2))
    else:
        print(f"On {len(evaluation.y):,} rows:\n{format_table(table(summary, 'test'))}")
        print(f"{evaluation.unseen_share:.1%} of the nonzeros have ids unseen in training.")
