"""Chooses the one network address at which the coordinator listens.

The coordinator has no authentication, and by default JAX makes it listen on every interface.
"""

import ipaddress
import logging
import os
import socket
from contextlib import suppress

from jaxfourier.errors import InputError

# Reserved for documentation, so only the default route leads there. Nothing is sent to it.
_ANY_OTHER_HOST = "192.0.2.1", 9

logger = logging.getLogger(__name__)


def coordinator_options(coordinator: str, process_id: int | None) -> dict[str, str]:
    """Return the addresses for `jax.distributed.initialize`: where to connect, and where to listen.

    Args:
        coordinator: Process 0's HOST:PORT, as every process was given it.
        process_id: The index of this process. Only process 0 listens.

    Raises:
        InputError: If this is process 0, and HOST is not an address of its machine.
    """
    if os.environ.get("JAX_COORDINATOR_BIND_ADDRESS"):  # The user's own choice, which JAX reads.
        return {"coordinator_address": coordinator}
    host, _, port = coordinator.rpartition(":")
    addresses = _resolve(host.strip("[]"))
    if process_id != 0 and not _is_loopback_only(addresses):
        return {"coordinator_address": coordinator}
    if _is_loopback_only(addresses) and not _names_loopback(host.strip("[]")):
        # Many systems map their own name to loopback, which no other host can reach.
        addresses = _outward_address() or addresses
        logger.info("%s resolves to loopback here, so %s is used instead.", host, addresses[0])
    local_address = next(filter(_is_own, sorted(addresses, key=_is_loopback)), None)
    if local_address is None:
        raise InputError(
            f"Process 0 must run on the coordinator's host, but {host} is no address of this "
            "machine. Check --coordinator. Behind a proxy or in a container, set "
            "JAX_COORDINATOR_BIND_ADDRESS to the ADDRESS:PORT to listen on."
        )
    address = f"[{local_address}]:{port}" if ":" in local_address else f"{local_address}:{port}"
    return {"coordinator_address": address, "coordinator_bind_address": address}


def _resolve(host: str) -> list[str]:
    """Return the addresses of a host.

    They are sorted, with IPv4 first, so that all processes on one host choose the same one.
    """
    with suppress(OSError, UnicodeError):
        entries = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        return sorted({str(entry[4][0]) for entry in entries}, key=lambda text: (":" in text, text))
    return []


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _is_loopback_only(addresses: list[str]) -> bool:
    return bool(addresses) and all(map(_is_loopback, addresses))


def _names_loopback(host: str) -> bool:
    with suppress(ValueError):
        return _is_loopback(host)
    return host.lower() == "localhost"


def _is_own(address: str) -> bool:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with suppress(OSError), socket.socket(family) as probe:
        probe.bind((address, 0))
        return not ipaddress.ip_address(address).is_unspecified
    return False


def _outward_address() -> list[str]:
    """Return this machine's address on its default route, if it has one."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect(_ANY_OTHER_HOST)  # For UDP, this only looks the route up.
        return [probe.getsockname()[0]]
    return []
