"""The store: tensors' bytes rest in a tier, and only the last few that were used are loaded."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fulmen.strategies.offloading.tiers import CPU, Disk, HostMemory, PendingCopy

#: Held while a store changes, for a background save reads tensors while training goes on.
LOCK = threading.RLock()


class Page:
    """The bytes of one tensor and of all its views."""

    def __init__(self, store: Store, nbytes: int) -> None:
        self.store, self.nbytes = store, nbytes
        #: Its place in the tier, from the first time that it leaves.
        self.home: Any = None
        #: Where it is loaded, or is on its way to.
        self.device: torch.device | None = None
        self.data: Tensor | None = None
        self.arrival: PendingCopy | None = None
        #: It differs from its home. A page that does not, such as a frozen weight, is never written again.
        self.is_dirty = False


class PrefetchOrder:
    """The pages that some work is expected to use, in order, and those that it has used."""

    def __init__(self, pages: Iterable[Page] = ()) -> None:
        self.pages = [weakref.ref(page) for page in dict.fromkeys(pages)]
        self.positions = {id(reference()): index for index, reference in enumerate(self.pages)}
        self.used: weakref.WeakKeyDictionary[Page, None] = weakref.WeakKeyDictionary()

    def order(self) -> list[Page]:
        with LOCK:
            return list(self.used)


class Store:
    def __init__(self, tier: HostMemory | Disk) -> None:
        self.tier = tier
        #: How many bytes may stay loaded on the host and on a device, and how many are fetched before they are needed.
        self.host_limit = self.device_limit = self.lookahead = 0
        self.pages: weakref.WeakSet[Page] = weakref.WeakSet()
        #: The least recently used comes first.
        self._loaded: weakref.WeakKeyDictionary[Page, None] = weakref.WeakKeyDictionary()
        self._plan = PrefetchOrder()

    def add(self, data: Tensor) -> Page:
        """A page that takes over `data`, which is flat bytes."""
        page = Page(self, len(data))
        self.pages.add(page)
        self._plan.used[page] = None
        self.mark_changed(page, data)
        return page

    def fetch(self, page: Page, device: torch.device) -> Tensor:
        """The page's bytes on `device`. Whoever writes to them must call `mark_changed` afterwards."""
        self._start_loading(page, device, is_early=False)
        data = self._wait_for(page)
        if page not in self._plan.used:
            self._plan.used[page] = None
            self._prefetch_after(page, device)
        return data

    def mark_changed(self, page: Page, data: Tensor) -> None:
        if page.data is not data:  # new, or it had to make room while the operation held it
            self._make_room(data.device, page.nbytes)
        page.data, page.device, page.arrival, page.is_dirty = data, data.device, None, True
        self._note_use(page)

    def evict(self, page: Page) -> None:
        """If the write fails, the page stays as it is."""
        if page.is_dirty:
            page.home, page.is_dirty = self.tier.write(self._wait_for(page), page.home), False
        page.data = page.device = page.arrival = None
        self._loaded.pop(page, None)

    def expose(self, page: Page) -> Tensor:
        """The page's home as host memory, with its present values, for code that reads through a pointer."""
        self.evict(page)
        return self.tier.expose(page.home)

    def evict_all(self) -> None:
        for page in list(self._loaded):
            self.evict(page)
        self.tier.link.settle()

    @contextmanager
    def expecting(self, pages: Iterable[Page]) -> Iterator[PrefetchOrder]:
        """Inside, using one of `pages` starts to load those after it. A wrong guess costs only time."""
        outer, self._plan = self._plan, PrefetchOrder(pages)
        try:
            yield self._plan
        finally:
            self._plan = outer

    def _prefetch_after(self, page: Page, device: torch.device) -> None:
        plan, ahead = self._plan, 0
        for index in range(plan.positions.get(id(page), len(plan.pages)) + 1, len(plan.pages)):
            following = plan.pages[index]()
            if following is not None and following.store is self and following not in plan.used:
                ahead += following.nbytes
                if ahead > self.lookahead:
                    return
                self._start_loading(following, device, is_early=True)

    def _start_loading(self, page: Page, device: torch.device, is_early: bool) -> None:
        if page.device != device:
            self.evict(page)
            self._make_room(device, page.nbytes)
            page.arrival, page.device = self.tier.read(page.home, device, is_early), device
        self._note_use(page)

    def _wait_for(self, page: Page) -> Tensor:
        if page.arrival is not None:
            page.data, page.arrival = page.arrival(), None
        assert page.data is not None
        return page.data

    def _note_use(self, page: Page) -> None:
        self._loaded.pop(page, None)
        self._loaded[page] = None

    def _make_room(self, device: torch.device, nbytes: int) -> None:
        there = [page for page in self._loaded if page.device == device]
        excess = sum(page.nbytes for page in there) + nbytes - (self.host_limit if device == CPU else self.device_limit)
        for page in there:
            if excess <= 0:
                return
            self.evict(page)
            excess -= page.nbytes
