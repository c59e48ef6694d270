"""A worker's side of sharing the device: it asks the pool for a turn, and its clock stops while it is kept waiting."""

import contextlib
import enum
import fcntl
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any


class Turn(enum.Enum):
    NONE = enum.auto()
    SHARED = enum.auto()
    ALONE = enum.auto()


def lock_device(folder: Path, turn: Turn) -> IO[str]:
    """Among all the commands that work in `folder`, until the file is closed."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = (folder / "device.lock").open("w")
    fcntl.flock(lock, fcntl.LOCK_EX if turn is Turn.ALONE else fcntl.LOCK_SH)
    return lock


class Seat:
    """`idle_s` is a shared number, to which the pool adds the time that it holds this worker up."""

    def __init__(self, pool: Connection, folder: Path, idle_s: Any) -> None:
        self._pool, self._folder, self._idle_s = pool, folder, idle_s
        self._lock: IO[str] | None = None
        self.turn = Turn.NONE

    def clock_s(self) -> float:
        return time.monotonic() - self._idle_s.value

    def take(self, turn: Turn) -> None:
        """Gives up the present turn, and waits for that one."""
        if turn is self.turn:
            return
        if self._lock:
            self._lock.close()
        self._lock, self.turn = None, turn
        self._pool.send(turn)
        if turn is not Turn.NONE:
            self._pool.recv()
            start = time.monotonic()
            self._lock = lock_device(self._folder, turn)
            self._idle_s.value += time.monotonic() - start

    @contextlib.contextmanager
    def holding(self, turn: Turn) -> Iterator[None]:
        before = self.turn
        self.take(turn)
        try:
            yield
        finally:
            self.take(before)
