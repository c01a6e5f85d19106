"""Objects that are read and written by slicing, on pinflow's threads.

h5py has one lock for the whole process, and holds it while ``items()``, ``values()`` or ``visit``
runs the user's code. If that code waits for pinflow, no other thread can use h5py. The waiting
thread then makes the calls itself, and a helper thread does the waiting.
"""

import collections
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from pinflow import _frameworks

_T = TypeVar("_T")
_Task = tuple[Callable[[], Any], "Future[Any]"]

# h5py's lock has no wait with a time limit, so a thread that must not block on it polls.
_POLL_SECONDS = 0.001

# Calls for the thread that holds h5py's lock to make.
_tasks: collections.deque[_Task] = collections.deque()
_changed = threading.Condition()
# pinflow's own readers take this before h5py's lock, so they never poll against each other.
_turn = threading.Lock()
# The threads that are inside a call to a store, and those inside `serve`.
_callers: list[int] = []
_servers: list[int] = []


class Store:
    """Slices ``value`` in a way that cannot wait for ever for h5py's lock."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self._package = type(value).__module__.partition(".")[0]

    def __getitem__(self, records: slice) -> Any:
        return self._call(lambda: self._value[records])

    def __setitem__(self, records: slice, values: Any) -> None:
        self._call(lambda: self._value.__setitem__(records, values))

    def _call(self, job: Callable[[], Any]) -> Any:
        lock = _h5py_lock()
        if lock is None or lock._is_owned() or self._package == "zarr":
            return job()
        if self._package == "h5py":
            with _turn:
                return _when_free(lock, job, keep_lock=True)
        # Any other object may use h5py, even from other threads, so the lock is tested and not held.
        # The test is skipped while another of pinflow's calls may be the one that holds the lock.
        if _callers and not _servers:
            with _listed_in(_callers):
                return job()
        return _when_free(lock, job, keep_lock=False)


def _h5py_lock() -> Any:
    lock = getattr(sys.modules.get("h5py._objects"), "phil", None)
    return lock if hasattr(lock, "_is_owned") else None


def holds_h5py() -> bool:
    """Whether this thread holds h5py's lock."""
    lock = _h5py_lock()
    return lock is not None and bool(lock._is_owned())


def release_h5py() -> int:
    """Lets go of h5py's lock, and tells how many times this thread had taken it."""
    holds = 0
    while holds_h5py():
        _h5py_lock().release()
        holds += 1
    return holds


def acquire_h5py(holds: int) -> None:
    for _ in range(holds):
        _h5py_lock().acquire()


@contextlib.contextmanager
def _listed_in(threads: list[int]) -> Iterator[None]:
    threads.append(threading.get_ident())
    try:
        yield
    finally:
        threads.remove(threading.get_ident())


def _when_free(lock: Any, job: Callable[[], Any], keep_lock: bool) -> Any:
    """Runs ``job`` here once the lock is free, unless its holder has run it by then."""
    if not lock.acquire(False):
        task = _post(job)
        answered = threading.Event()
        task[1].add_done_callback(lambda _: answered.set())
        while not lock.acquire(False):
            if answered.wait(_POLL_SECONDS):
                return task[1].result()
        try:
            _tasks.remove(task)
        except ValueError:
            lock.release()
            return task[1].result()
    with _listed_in(_callers), contextlib.ExitStack() as held:
        held.callback(lock.release)
        if not keep_lock:
            held.close()
        return job()


def _post(job: Callable[[], Any]) -> _Task:
    task: _Task = job, Future()
    with _changed:
        _tasks.append(task)
        _changed.notify_all()
    return task


def on_server(job: Callable[[], _T]) -> _T:
    """Runs ``job`` on the thread that is inside `serve`."""
    result: _T = _post(job)[1].result()
    return result


def serve(work: Callable[[], _T]) -> _T:
    """Runs ``work`` on a helper thread, and the calls that need h5py's lock on this one."""
    outcome: Future[_T] = Future()
    enter = _frameworks.thread_state()

    def run_work() -> None:
        with enter():
            _settle(outcome, work)
        with _changed:
            _changed.notify_all()

    interruption: BaseException | None = None
    with _listed_in(_servers):
        threading.Thread(target=run_work, name="pinflow-h5py", daemon=True).start()
        while not outcome.done():
            try:
                with _changed:
                    _changed.wait_for(lambda: _tasks or outcome.done())
                    task = _tasks.popleft() if _tasks else None
            except BaseException as error:
                # Ctrl-C ends the work, by failing its next call.
                interruption = error
                continue
            if task and interruption:
                task[1].set_exception(interruption)
            elif task:
                _settle(task[1], task[0])
    if interruption:
        raise interruption
    return outcome.result()


def _settle(outcome: "Future[_T]", job: Callable[[], _T]) -> None:
    try:
        outcome.set_result(job())
    except BaseException as error:
        outcome.set_exception(error)
