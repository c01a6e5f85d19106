"""The thread that reads a loader ahead of its consumer."""

import atexit
import collections
import os
import threading
import weakref
from collections.abc import Callable, Iterator

from pinflow import _frameworks, _stores
from pinflow._prefetch.moving import Moved, Mover

# The seconds that a loop's end waits for the batch being read. A slower one ends in the background.
_LONGEST_WAIT = 2.0


#: A batch, or the exception that came in its place.
Item = Moved | BaseException


def read(batches: Iterator[object], mover: Mover) -> Item:
    try:
        return mover.move(next(batches))
    except StopIteration:
        # The original's traceback would keep the iterator alive.
        return StopIteration()
    except BaseException as error:
        # So would this frame, through the error's traceback.
        del batches
        return error


class Backlog:
    """What has been read from an iterator and not yet taken. It may outlast a loop."""

    def __init__(self) -> None:
        self.items: collections.deque[Item] = collections.deque()
        self.changed = threading.Condition()
        self.reader: Reader | None = None

    def take(self) -> Item:
        with self.changed:
            self.changed.wait_for(lambda: self.items)
            self.changed.notify_all()
            return self.items.popleft()


class Reader(threading.Thread):
    """Keeps ``depth`` batches in a backlog. The loader runs in the stream and modes of the thread
    that made the reader, as it would without one.

    A loader that yields from inside h5py's ``items()`` keeps h5py's lock, which the consumer may
    need. The reader then stops, and the lock passes to the consumer, who reads on by itself.
    """

    def __init__(self, backlog: Backlog, read_one: Callable[[], Item], depth: int) -> None:
        super().__init__(name="pinflow-prefetch", daemon=True)
        self.stopped = False
        self.process = os.getpid()
        self._items = backlog.items
        self._changed = backlog.changed
        self._read: Callable[[], Item] | None = read_one
        self._depth = depth
        #: How many times the loader had taken h5py's lock when the reader let go of it.
        self._h5py_holds = 0
        self._enter = _frameworks.thread_state()
        _READERS.add(self)
        self.start()

    def run(self) -> None:
        try:
            with self._enter():
                while self._read and self._wait_for_room() and self._put(self._read()):
                    pass
        except BaseException as error:
            self._put(error)
        finally:
            self._read = None

    def _wait_for_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self.stopped or len(self._items) < self._depth)
            return not self.stopped and all(isinstance(item, Moved) for item in self._items)

    def _put(self, item: Item) -> bool:
        with self._changed:
            self._h5py_holds += _stores.release_h5py()
            self.stopped = self.stopped or self._h5py_holds > 0
            self._items.append(item)
            self._changed.notify_all()
        return isinstance(item, Moved)

    def stop(self, timeout: float | None = _LONGEST_WAIT) -> None:
        if self.process != os.getpid():
            return
        with self._changed:
            self.stopped = True
            self._changed.notify_all()
        # The collector may end a loop on any thread, even this one.
        if threading.current_thread() is not self:
            self.join(timeout)
            holds, self._h5py_holds = self._h5py_holds, 0
            _stores.acquire_h5py(holds)

    def finish(self) -> None:
        """Stops it, and waits for the batch that it is reading, which may need h5py's lock."""
        holds = _stores.release_h5py() if self.is_alive() else 0
        try:
            self.stop(timeout=None)
        finally:
            _stores.acquire_h5py(holds)


_READERS: weakref.WeakSet[Reader] = weakref.WeakSet()


@atexit.register
def _stop_readers() -> None:
    for reader in list(_READERS):
        if not reader.stopped:
            reader.stop()
