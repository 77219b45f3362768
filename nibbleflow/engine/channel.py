"""A worker's end of a connection to another of the engine's processes."""

import select
import socket
import threading
from typing import Any

from nibbleflow.engine.messages import FrontMessage, MessageDecoder, WorkerMessage, encode

READ_BYTES = 1 << 20


class Channel:
    """Sends and receives messages over a socket. Any thread may send, but only one may receive."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._decoder = MessageDecoder()
        self._send_lock = threading.Lock()

    def send(self, *messages: FrontMessage | WorkerMessage) -> None:
        with self._send_lock:
            self.connection.sendall(encode(*messages))

    def receive(self, timeout: float | None = None) -> list[Any]:
        """Read once, and return the messages that are now complete, which may be none.

        Raise ConnectionResetError if the other end has closed.
        """
        readable, _, _ = select.select([self.connection], [], [], timeout)
        if not readable:
            return []
        data = self.connection.recv(READ_BYTES)
        if not data:
            raise ConnectionResetError
        return self._decoder.feed(data)
