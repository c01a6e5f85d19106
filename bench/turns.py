"""Lets the processes of two builds run alternately, so that a slow moment affects both alike."""

from contextlib import suppress
from multiprocessing.connection import Connection


class Turns:
    """One process's side. Only one of the two runs at a time, until either ends."""

    def __init__(self, other: Connection) -> None:
        self._other = other

    def wait(self) -> None:
        with suppress(EOFError, ConnectionError):
            self._other.recv()

    def let_the_other_run(self) -> None:
        with suppress(ConnectionError):
            self._other.send(None)
        self.wait()
