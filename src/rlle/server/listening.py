"""The socket, and uvicorn on it."""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from rlle.errors import InputError, first_line
from rlle.runtime.events import log
from rlle.server.connections import MAX_HEADER_BYTES, BoundedProtocol


@contextmanager
def bound(host: str, port: int) -> Iterator[socket.socket]:
    """Take the port before the model loads, so that a wrong one costs no time. It refuses connections until `run`.

    Args:
        host: A name or an address of this machine.
        port: The port, or 0 for a free one.
    """
    with _explaining_failure(host, port):
        # IPv4 first: many clients try only that for `localhost`.
        family, *_, address = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
        listener = socket.socket(family)
    with listener:
        # A restart need not wait for old connections to time out. On Windows, this would let others take the port.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        if family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        # Connections inherit this. Without it, each answer's body would wait 40 ms for the headers to be acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with _explaining_failure(host, port):
            listener.bind(address)
        yield listener


def run(app: FastAPI, listener: socket.socket) -> None:
    """Serve until SIGINT or SIGTERM. uvicorn finishes the running requests, and then raises the signal again.

    Args:
        app: The routes, with their model loaded.
        listener: A socket from `bound`.
    """
    host, port = listener.getsockname()[:2]
    with _explaining_failure(host, port):  # Another server may have begun to listen while the model loaded.
        listener.listen()
    if not ipaddress.ip_address(host).is_loopback:
        log.warning("Anyone who can reach this port can use the model: the server has no authentication.")
    shown_host = f"[{host}]" if ":" in host else host
    log.info("Serving on http://%s:%d. Open it to try images, or its /docs for the API.", shown_host, port)
    # Without a `log_config` it leaves the process's logging alone, and only its warnings and errors show.
    config = uvicorn.Config(
        app,
        http=BoundedProtocol,
        h11_max_incomplete_event_size=MAX_HEADER_BYTES,
        log_config=None,
        lifespan="on",
        ws="none",
    )
    uvicorn.Server(config).run([listener])


@contextmanager
def _explaining_failure(host: str, port: int) -> Iterator[None]:
    """uvicorn would exit the process."""
    try:
        yield
    except (OSError, UnicodeError) as error:
        message = f"Can't listen on {host}, port {port}: {first_line(error)}. Choose another --host or --port."
        raise InputError(message) from error
