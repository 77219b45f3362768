"""Has the system end a TCP connection whose other end has vanished, as when its host loses power."""

import socket
from contextlib import suppress

PROBE_SECONDS = 30


def drop_if_unresponsive(connection: socket.socket, seconds: int) -> None:
    """End the connection once its other end has been out of reach, or has read nothing, for this long.

    The connections that a listening socket accepts inherit this.
    """
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    settings = {
        "TCP_KEEPIDLE": PROBE_SECONDS,
        "TCP_KEEPINTVL": PROBE_SECONDS,
        "TCP_USER_TIMEOUT": seconds * 1000,
    }
    for name, value in settings.items():
        with suppress(AttributeError, OSError):  # Linux has all three
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
