"""What `predict` and `evaluate` share: opening a model, and reading a file for it."""

from collections.abc import Iterator, Sequence

from rp_jax.data.blocks import Block, merge_small_blocks
from rp_jax.data.files import stream
from rp_jax.pipeline.evaluation import read_options
from rp_jax.pipeline.model import Model
from rp_jax.pipeline.workdir import load, own_code
from rp_jax.system.compilation import use_compilation_cache


def open_model(workdir: str, config: str) -> Model:
    """`config` names the file that has any code of the user's."""
    use_compilation_cache()
    if not config:
        return load(workdir)
    from rp_jax.pipeline.config import from_file

    return load(workdir, **own_code(from_file(config)))


def read_for(
    model: Model, files: Sequence[str], *, need_labels: bool, keep: Sequence[str] = ()
) -> Iterator[Block]:
    """Standard input is passed on as it arrives. A dense array stays dense, to show its width."""
    blocks = stream(files, read_options(model, keep), need_labels=need_labels, dense=True)
    return blocks if "-" in files else merge_small_blocks(blocks)
