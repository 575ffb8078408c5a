"""The store: tensors' bytes rest in a tier, and only the last few that were used are loaded."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fulmen.strategies.common.streams import CPU
from fulmen.strategies.offloading.copier import PendingCopy
from fulmen.strategies.offloading.tiers import Disk, HostMemory

#: Held while a store changes, because a background save reads tensors while training goes on.
LOCK = threading.RLock()


class Page:
    """The bytes of one tensor and of all its views."""

    def __init__(self, store: Store, nbytes: int) -> None:
        self.store = store
        self.nbytes = nbytes
        #: Its place in the tier, from the first time that it is evicted.
        self.backing: Any = None
        #: Where it is loaded, or is on its way to.
        self.device: torch.device | None = None
        self.data: Tensor | None = None
        self.pending_copy: PendingCopy | None = None
        #: It differs from its backing. A page that does not, such as a frozen weight, is never written again.
        self.is_dirty = False


class PrefetchOrder:
    """The pages that some work is expected to use, in order, and those that it has used."""

    def __init__(self, pages: Iterable[Page] = ()) -> None:
        self.pages = [weakref.ref(page) for page in dict.fromkeys(pages)]
        self.positions = {id(reference()): index for index, reference in enumerate(self.pages)}
        self.used: weakref.WeakKeyDictionary[Page, None] = weakref.WeakKeyDictionary()

    def order(self) -> list[Page]:
        """The pages that were used, in the order of their first use."""
        with LOCK:
            return list(self.used)


class Store:
    """A cache of loaded pages over a tier. It evicts the least recently used page, and prefetches the next ones."""

    def __init__(self, tier: HostMemory | Disk) -> None:
        self.tier = tier
        #: How many bytes may stay loaded on the host, and on a device.
        self.host_limit = 0
        self.device_limit = 0
        #: How many bytes are prefetched.
        self.lookahead = 0
        self.pages: weakref.WeakSet[Page] = weakref.WeakSet()
        #: The least recently used comes first.
        self._loaded: weakref.WeakKeyDictionary[Page, None] = weakref.WeakKeyDictionary()
        self._prefetch_order = PrefetchOrder()

    def add(self, data: Tensor) -> Page:
        """A page that takes over `data`, which is flat bytes."""
        page = Page(self, len(data))
        self.pages.add(page)
        self._prefetch_order.used[page] = None
        self.mark_changed(page, data)
        return page

    def fetch(self, page: Page, device: torch.device) -> Tensor:
        """The page's bytes on `device`. Whoever writes to them must call `mark_changed` afterwards."""
        self._start_loading(page, device, is_prefetch=False)
        data = self._wait_for(page)
        if page not in self._prefetch_order.used:
            self._prefetch_order.used[page] = None
            self._prefetch_after(page, device)
        return data

    def mark_changed(self, page: Page, data: Tensor) -> None:
        if page.data is not data:  # The page is new, or was evicted while the operation held it.
            self._make_room(data.device, page.nbytes)
        page.data = data
        page.device = data.device
        page.pending_copy = None
        page.is_dirty = True
        self._mark_used(page)

    def evict(self, page: Page) -> None:
        """Unload the page, after writing any changes to the tier. If the write fails, the page stays as it is."""
        if page.is_dirty:
            page.backing = self.tier.write(self._wait_for(page), page.backing)
            page.is_dirty = False
        page.data = page.device = page.pending_copy = None
        self._loaded.pop(page, None)

    def expose(self, page: Page) -> Tensor:
        """The page's backing as host memory, with its present values, for code that reads through a pointer."""
        self.evict(page)
        return self.tier.expose(page.backing)

    def evict_all(self) -> None:
        for page in list(self._loaded):
            self.evict(page)
        self.tier.finish_writes()

    @contextmanager
    def expecting(self, pages: Iterable[Page]) -> Iterator[PrefetchOrder]:
        """Inside, using one of `pages` starts to load those after it. A wrong guess costs only time."""
        outer = self._prefetch_order
        self._prefetch_order = PrefetchOrder(pages)
        try:
            yield self._prefetch_order
        finally:
            self._prefetch_order = outer

    def _prefetch_after(self, page: Page, device: torch.device) -> None:
        order = self._prefetch_order
        position = order.positions.get(id(page))
        if position is None:
            return
        bytes_ahead = 0
        for index in range(position + 1, len(order.pages)):
            following = order.pages[index]()
            if following is not None and following.store is self and following not in order.used:
                bytes_ahead += following.nbytes
                if bytes_ahead > self.lookahead:
                    return
                self._start_loading(following, device, is_prefetch=True)

    def _start_loading(self, page: Page, device: torch.device, is_prefetch: bool) -> None:
        if page.device != device:
            if device == CPU and self.tier.copier.stream is not None:
                self._start_downloads()
            self.evict(page)
            self._make_room(device, page.nbytes)
            page.pending_copy = self.tier.read(page.backing, device, is_prefetch)
            page.device = device
        self._mark_used(page)

    def _start_downloads(self) -> None:
        """The host is about to compute. With all changed pages on their way, it waits for the device only once."""
        for page in [page for page in self._loaded if page.is_dirty and page.device != CPU]:
            self.evict(page)

    def _wait_for(self, page: Page) -> Tensor:
        if page.pending_copy is not None:
            page.data = page.pending_copy()
            page.pending_copy = None
        assert page.data is not None
        return page.data

    def _mark_used(self, page: Page) -> None:
        self._loaded.pop(page, None)
        self._loaded[page] = None

    def _make_room(self, device: torch.device, nbytes: int) -> None:
        limit = self.host_limit if device == CPU else self.device_limit
        resident = [page for page in self._loaded if page.device == device]
        excess = sum(page.nbytes for page in resident) + nbytes - limit
        for page in resident:
            if excess <= 0:
                return
            self.evict(page)
            excess -= page.nbytes
