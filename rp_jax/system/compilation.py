"""Keeping XLA's compiled programs between commands."""

import contextlib
from pathlib import Path

import jax
import platformdirs

_MOST_BYTES = 1 << 25  # JAX reads the age of every entry whenever it adds one, so keep them few.


def use_compilation_cache() -> None:
    """Turns on JAX's persistent cache, unless the user has set one. Only commands call this."""
    if jax.config.values["jax_compilation_cache_dir"] or jax.process_count() > 1:
        return
    folder = Path(platformdirs.user_cache_dir("rp_jax")) / "programs"
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        (folder / ".lockfile").touch()  # JAX would warn at each program if it could not write.
        if not folder.stat().st_mode & 0o022:  # Whoever can write there can make us run their code.
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
