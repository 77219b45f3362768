"""A worker's end of a connection to another of the engine's processes."""

import select
import socket
import threading
from typing import Any

from nibbleflow.engine.messages import FrontMessage, MessageDecoder, WorkerMessage, encode

READ_BYTES = 1 << 20


class Channel:
    """Any thread may send. Only one may receive."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._decoder = MessageDecoder()
        self._sending = threading.Lock()

    def send(self, *messages: FrontMessage | WorkerMessage) -> None:
        with self._sending:
            self.connection.sendall(encode(*messages))

    def receive(self, timeout: float | None = None) -> list[Any]:
        if not select.select([self.connection], [], [], timeout)[0]:
            return []
        if not (data := self.connection.recv(READ_BYTES)):
            raise ConnectionResetError
        return self._decoder.feed(data)
