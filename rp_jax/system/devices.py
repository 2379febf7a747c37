"""Data parallelism. Every device holds the whole model and takes a share of each batch's rows.

With one device, all of this does nothing.
"""

import contextlib
import itertools
import json
import os
import sys
import traceback
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from rp_jax.core.errors import InputError, check_count
from rp_jax.core.sparse import padded
from rp_jax.system.terminal import short_errors

_LONGEST_WAIT_MS = 7 * 24 * 3600 * 1000  # A host that dies is noticed by its missing heartbeat.
_KEPT_ON_A_CPU = 1 << 28  # bytes; there the data is a second copy in the same memory
_barriers = itertools.count()


def _sharding(*axes: str) -> NamedSharding:
    in_host_order = np.array(sorted(jax.devices(), key=lambda device: device.process_index))
    mesh = Mesh(in_host_order, ("rows",), axis_types=(AxisType.Auto,))
    return NamedSharding(mesh, PartitionSpec(*axes))


def are_several() -> bool:
    return jax.device_count() > 1


def is_leader() -> bool:
    """Whether this is the host that writes the files."""
    return jax.process_index() == 0


def can_keep(size: int) -> bool:
    """Whether training data of this many bytes should stay on the device."""
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return not are_several() and size <= (memory // 4 if memory else _KEPT_ON_A_CPU)


def host_shares(n: int) -> list[slice]:
    """Each host's part of `n` rows. All are one size, so the last may reach past `n`."""
    size = -(-n // jax.device_count()) * jax.local_device_count()
    return [slice(i * size, (i + 1) * size) for i in range(jax.process_count())]


def _placed(tree: Any, sharding: NamedSharding) -> Any:
    return jax.tree.map(
        lambda x: jax.make_array_from_process_local_data(sharding, np.asarray(x)), tree
    )


def divided(share: Any) -> Any:
    """The arrays whose first axes are made of every host's `share`, spread over the devices."""
    return _placed(share, _sharding("rows"))


def replicated(tree: Any) -> Any:
    """Arrays that are the same on every host, copied to every device."""
    return _placed(tree, _sharding()) if are_several() else tree


def local(tree: Any) -> Any:
    """The inverse of `replicated`."""
    return jax.tree.map(lambda x: x.addressable_data(0), tree) if are_several() else tree


def throttle(result: jax.Array) -> None:
    """Waits for a step on several CPU devices, which deadlock when many steps are queued."""
    if are_several() and jax.default_backend() == "cpu":
        result.block_until_ready()


def keep_divided(tree: Any) -> Any:
    """Under `jit`, has each device compute its rows of these arrays."""
    return jax.lax.with_sharding_constraint(tree, _sharding("rows")) if are_several() else tree


def keep_whole(tree: Any) -> Any:
    """Under `jit`, gives every device all of these arrays."""
    return jax.lax.with_sharding_constraint(tree, _sharding()) if are_several() else tree


def from_all_hosts(x: np.ndarray) -> np.ndarray:
    """Every host's `x`, stacked."""
    return np.asarray(multihost_utils.process_allgather(x)) if jax.process_count() > 1 else x[None]


def shared(n: int, compute: Callable[[slice], np.ndarray]) -> np.ndarray:
    """`compute(slice(0, n))`, of which each host computes its share."""
    if jax.process_count() == 1:
        return compute(slice(0, n))
    rows = host_shares(n)[jax.process_index()]
    part = padded(compute(rows), rows.stop - rows.start, 0)
    wait_for_hosts()
    return np.concatenate(from_all_hosts(part))[:n]


def check_agreed(what: str, value: Any) -> None:
    """Refuses to go on unless this JSON `value` is the same on every host."""
    wait_for_hosts()
    checksums = from_all_hosts(np.array([zlib.crc32(json.dumps(value).encode())], np.uint32))
    if (others := np.flatnonzero(checksums != checksums[0])).size:
        raise InputError(f"process {others[0]} has another {what} than process 0")


def wait_for_hosts() -> None:
    """Returns once every host has come this far, however long that takes."""
    if jax.process_count() > 1:
        from orbax.checkpoint import multihost  # Slow to import, and one host needs none of it.

        multihost.get_barrier_sync_fn()(key=f"rp_jax{next(_barriers)}", timeout_ms=_LONGEST_WAIT_MS)


@contextlib.contextmanager
def joining(coordinator: str, processes: int | None, process: int | None) -> Iterator[None]:
    """For a command: runs the block as one of several hosts, if there is a `coordinator`."""
    if not coordinator and processes is None and process is None:
        yield
        return
    options = {} if coordinator == "auto" else _cluster_options(coordinator, processes, process)
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from us.
    try:
        jax.distributed.initialize(**options, shutdown_timeout_seconds=30)
    except ValueError as error:
        raise InputError(f"--coordinator={coordinator} found no cluster ({error})") from None
    try:
        with short_errors():
            yield
        return
    except SystemExit as stop:
        if not isinstance(stop.code, str):  # A signal, on which the others are stopping too.
            raise
        print(stop.code, file=sys.stderr, flush=True)
    except Exception:
        traceback.print_exc()
    os._exit(1)  # An orderly exit would wait for hosts that are waiting for this one.


def _cluster_options(
    coordinator: str, processes: int | None, process: int | None
) -> dict[str, Any]:
    if not coordinator.rpartition(":")[2].isdigit() or processes is None or process is None:
        raise InputError("give --coordinator=auto, or =ADDRESS:PORT with --processes and --process")
    count = check_count("--processes", processes, most=2**16)
    return {
        "coordinator_address": coordinator,
        "coordinator_bind_address": coordinator,  # JAX would listen on every interface.
        "num_processes": count,
        "process_id": check_count("--process", process, least=0, most=count - 1),
        "cluster_detection_method": "deactivate",
    }
