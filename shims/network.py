"""Selection of gloo's network interface on a node whose host name resolves to a loopback address."""

from __future__ import annotations

import os
import socket
from contextlib import suppress

from dscompat._support.log import logger


def _is_loopback(host: str) -> bool:
    """Return whether `host` resolves to loopback, or does not resolve, in which case gloo falls back to loopback."""
    try:
        return socket.gethostbyname(host).startswith("127.")
    except OSError:
        return True


def _get_source_address(host: str) -> str | None:
    """Return the local address of the route to `host`, or None if there is no route."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, int(os.environ.get("MASTER_PORT", "1"))))  # selects a route without sending data
        return str(probe.getsockname()[0])
    return None


def select_gloo_interface() -> None:
    """Set GLOO_SOCKET_IFNAME in a multi-node run if other nodes could not reach this one by its host name.

    gloo listens on the address of the host name, which Debian and many containers resolve to 127.0.1.1.
    """
    import psutil

    master_address = os.environ.get("MASTER_ADDR", "localhost")
    is_single_node = master_address == "localhost" or master_address.startswith("127.")
    is_single_node = is_single_node or os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]
    if is_single_node or "GLOO_SOCKET_IFNAME" in os.environ or not _is_loopback(socket.gethostname()):
        return
    interfaces = {
        address.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET and not address.address.startswith("127.")
    }
    if not interfaces:
        return
    # On the first node MASTER_ADDR resolves to loopback too, so the first interface is the fallback.
    interface = interfaces.get(_get_source_address(master_address) or "", next(iter(interfaces.values())))
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    logger.warning_once(
        f"this node's host name resolves to loopback, so gloo uses {interface}. Set GLOO_SOCKET_IFNAME to override."
    )
