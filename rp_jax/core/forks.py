"""Failing at once in a forked process, where JAX would wait for ever on threads that are gone."""

import os
import sys

from rp_jax.core.errors import InputError

_forked_after_jax_started = False


def _note_fork() -> None:
    global _forked_after_jax_started
    # JAX has no public way to ask this that does not start it. Importing it would be slow, too.
    bridge = sys.modules.get("jax._src.xla_bridge")
    _forked_after_jax_started = bridge is not None and bool(bridge._backends)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def check_not_forked() -> None:
    """Call before running anything through XLA. NumPy and Numba code works after a fork."""
    if _forked_after_jax_started:
        raise InputError(
            "JAX cannot run in a process that was forked after JAX had started; "
            'start workers with multiprocessing.get_context("spawn")'
        )
