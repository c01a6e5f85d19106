"""Sharing one runner, which has the cache, between the loops that are open over a feed."""

import threading
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from pinflow import _native, _stores
from pinflow._feed.epochs import Epoch
from pinflow._sources import Sources
from pinflow._types import Blocks, Framework


@dataclass(frozen=True)
class Settings:
    batch_size: int
    drop_last: bool
    in_order: bool
    blocks: Blocks
    cache: int
    route: str | None
    #: None for the default, which may change while the feed lives.
    device: str | None
    framework: Framework | None


@dataclass
class _Loop:
    taken: int = 0
    #: The batches that remain before its runner has to be started again.
    started: int = 0
    is_over: bool = False
    spare: _native.Runner | None = None


class Runners:
    """The native runners of one feed. No device is opened before the first loop.

    A new loop takes the main runner. If an older loop then asks for a batch, it takes the main runner
    back if it is further along. Otherwise it gets a spare runner without a cache.
    """

    def __init__(self, sources: Sources, settings: Settings) -> None:
        self._sources = sources
        self._settings = settings
        self._main: _native.Runner | None = None
        self._holder: _Loop | None = None
        self._retired: _native.Report | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Runners, (self._sources, self._settings)

    def _new(self, cache: int) -> _native.Runner:
        return _native.Runner(self._sources.opened, **{**vars(self._settings), "cache": cache})

    def _reopen(self) -> None:
        """Without a cache, a source may change between loops."""
        if (
            (self._main is None or not self._settings.cache)
            and self._sources.reopen()
            and self._main is not None
        ):
            self._retire(self._main)
            self._main = None

    def _main_runner(self) -> _native.Runner:
        settings = self._settings
        device = _native.device_name(settings.device, framework=settings.framework)
        if self._main is not None and self._main.device != device:
            self._retire(self._main)
            self._main = None
        if self._main is None:
            self._main = self._new(settings.cache)
        return self._main

    def _retire(self, runner: _native.Runner) -> None:
        report = runner.report()
        self._retired = report if self._retired is None else self._retired + report

    def report(self) -> _native.Report:
        report = (self._main or self._main_runner()).report()
        return report if self._retired is None else self._retired + report

    def batches(self, epoch: Epoch) -> Generator[list[Any], None, None]:
        loop = _Loop()
        try:
            while arrays := self._next(loop, epoch):
                yield arrays
        finally:
            self._leave(loop)

    def _next(self, loop: _Loop, epoch: Epoch) -> list[Any] | None:
        with self._lock:
            runner = self._runner_for(loop)
            loop.started = loop.started or epoch.start(runner)
            if not loop.started:
                return None
            must_serve = _stores.holds_h5py() and self._sources.has_stores
            arrays = _stores.serve(runner.next) if must_serve else runner.next()
            loop.started -= 1
            loop.taken += 1
            epoch.advance()
            return arrays

    def _runner_for(self, loop: _Loop) -> _native.Runner:
        holder = self._holder
        if holder is loop and self._main is not None:
            return self._main
        is_free = holder is None or holder.is_over
        if is_free or loop.taken == 0 or (holder and loop.taken > holder.taken + 1):
            self._drop_spare(loop)
            if loop.taken == 0:
                self._reopen()
            runner = self._main_runner()
            self._holder = loop
            loop.started = 0
            return runner
        if loop.spare is None:
            loop.spare = self._new(cache=0)
            loop.started = 0
        return loop.spare

    def _drop_spare(self, loop: _Loop) -> None:
        spare, loop.spare = loop.spare, None
        if spare is not None and spare.stop():
            self._retire(spare)

    def _leave(self, loop: _Loop) -> None:
        loop.is_over = True
        self._drop_spare(loop)
        # The collector may end a loop at any point, even inside `_next`. The next start then
        # cancels the batches in flight.
        if self._lock.acquire(blocking=False):
            try:
                if self._holder is loop and self._main is not None:
                    self._main.stop()
            finally:
                self._lock.release()
