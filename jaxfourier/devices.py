"""Configures JAX and its devices in this process, and moves arrays to and from a mesh."""

import contextlib
import logging
import os
import stat
from collections.abc import Callable, Iterator
from functools import cache, wraps
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxfourier.errors import InputError

MAX_CACHE_BYTES = 2 * 2**30

logger = logging.getLogger(__name__)


@cache
def prepare_jax() -> None:
    """Start JAX. The user's own settings are kept, and so is a backend that has already started.

    Raises:
        InputError: If JAX cannot start its backend.
    """
    use_every_core()
    try:
        jax.devices()
    except (RuntimeError, AssertionError) as error:  # AssertionError: there is no backend at all.
        cause = str(error).partition("\n")[0].partition(" (set JAX_PLATFORMS")[0][:400].rstrip(".")
        cause = cause or f"it has no backend for {jax.config.values['jax_platforms']!r}"
        raise InputError(
            f"JAX cannot start: {cause}. No file is at fault. Only one process can use a TPU, so "
            "a running sweep may hold it. To use the CPU instead, set JAX_PLATFORMS=cpu."
        ) from error
    enable_compilation_cache()


def use_every_core() -> None:
    """Create one CPU device for each core, unless the user has chosen the number of devices.

    Small models scale far better with one run on each core than with several threads in one run.
    """
    chosen_by_flag = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if chosen_by_flag or jax.config.values["jax_num_cpu_devices"] > 0:
        return
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", usable_cores())


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def enable_compilation_cache() -> None:
    """Turn on JAX's persistent compilation cache, in a folder that only the user can write to.

    Anyone who can write to the cache can run code in this process.
    """
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    # Only the first process fills a cache, and GPUs that compile wait for each other's tuning.
    if jax.distributed.is_initialized() and jax.process_count() > 1:
        return
    try:
        cache_home = Path(os.environ.get("XDG_CACHE_HOME", ""))
        folder = (cache_home if cache_home.is_absolute() else Path.home() / ".cache") / "jaxfourier"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder_stat = folder.stat()
    except (OSError, RuntimeError):  # Without a home to write to, programs are compiled again.
        return
    others_can_write = folder_stat.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if hasattr(os, "getuid") and (others_can_write or folder_stat.st_uid != os.getuid()):
        logger.warning("Others can write to %s, so it is not used as a compilation cache.", folder)
    else:
        # JAX can evict only entries that were written under a limit, so those get their own folder.
        with contextlib.suppress(OSError):
            for entry in folder.glob("*-cache"):
                entry.unlink()
        jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
        if settings["jax_compilation_cache_max_size"] < 0:
            jax.config.update("jax_compilation_cache_max_size", MAX_CACHE_BYTES)


def switch_compilation_cache(on: bool) -> None:
    """Turn the compilation cache on or off, also if JAX has already compiled something."""
    jax.config.update("jax_enable_compilation_cache", on)
    compilation_cache.reset_cache()  # JAX reads that setting at its first compilation only.


def compile_collectives(program: Any, *arguments: Any) -> Any:
    """Compile a jitted program in which devices exchange data. On a CPU, bypass the cache.

    A CPU program that is loaded from the compilation cache does not keep the order of its
    collectives. Two devices can then each wait forever in a different one.
    """
    lowered = program.lower(*arguments)
    if jax.default_backend() != "cpu" or not jax.config.values["jax_enable_compilation_cache"]:
        return lowered.compile()
    switch_compilation_cache(on=False)
    try:
        return lowered.compile()
    finally:
        switch_compilation_cache(on=True)


@contextlib.contextmanager
def outside_users_mesh() -> Iterator[None]:
    """Suspend a mesh that the user has set with `jax.set_mesh`. Our programs have their own."""
    if jax.sharding.get_abstract_mesh().empty:
        yield
    else:
        with jax.set_mesh(None):
            yield


def shard_map(function: Callable[..., Any], mesh: Mesh, in_specs: Any, out_specs: Any) -> Any:
    """Apply `jax.shard_map` without its `check_vma` checks.

    Inputs of size zero are replaced by constants, because the compiler of JAX 0.11.2 crashes if it
    reads one.
    """

    def replace_if_empty(shard: jax.Array) -> jax.Array:
        return shard if shard.size else jnp.zeros(shard.shape, shard.dtype)

    @wraps(function)
    def on_device(*shards: Any) -> Any:
        return function(*jax.tree.map(replace_if_empty, shards))

    return jax.shard_map(
        on_device, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )


def placed(tree: Any, mesh: Mesh, spec: Any) -> Any:
    """Shard the arrays over the mesh. Each device that this process addresses gets its shard."""
    sharding = NamedSharding(mesh, spec)
    return jax.tree.map(
        lambda array: jax.make_array_from_callback(array.shape, sharding, array.__getitem__), tree
    )


def to_host(array: jax.Array | np.ndarray) -> np.ndarray:
    return np.asarray(addressable(array))


def addressable(array: Any) -> jax.Array | np.ndarray:
    """Return the array in a form that this process can read in full, replicating it if necessary.

    Replicating is a collective operation, so every process of the array's mesh must take part.
    """
    if isinstance(array, np.ndarray) or array.is_fully_addressable or array.is_fully_replicated:
        return array
    return in_turn(_replicating(array.sharding.mesh)(array))


def in_turn(results: Any) -> Any:
    """Return a program's results. Between CPU processes, wait for them first.

    There, the collectives of two programs that are under way together can deadlock.
    """
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        jax.block_until_ready(results)
    return results


@cache
def _replicating(mesh: Mesh) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda array: array, out_shardings=NamedSharding(mesh, PartitionSpec()))
