"""A weight or a gradient of which each rank stores some rows, and which is whole for whoever uses it.

The user's own Parameter stays in the module. What changes is its memory, and its class, which notices a use:

| While                           | its memory is                    | and its class                  |
|---------------------------------|----------------------------------|--------------------------------|
| its block computes              | the gathered buffer              | notices `data` and `detach`    |
| ... and it was sent in 16 bits  | the gathered buffer              | lets autocast's operations by  |
| nothing has touched it          | one NaN                          | notices every operation        |
| it has been touched or written  | a whole copy, this rank's alone  | either of those                |

A whole copy is freed as soon as nothing refers to it. If it was written to, it is merged into the shards first.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fulmen.strategies.common import torch_private
from fulmen.strategies.common.checksum import checksum
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.engine.placements.split_classes import SPLIT_OF, rounded_class, set_class, watching_class

#: The block's number, the weight's number in it, and 0 for the weight itself or the number of one of its gradients.
Key = tuple[int, int, int]

# These reach the tensor's memory, whatever its class overrides.
_get_data, _set_data = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]


class Source(Protocol):
    """Where whole values come from, and who frees them."""

    #: The tensors that have a whole copy on this rank, or a write that waits.
    touched: dict[Key, SplitTensor]
    #: One of the module's steps is running.
    in_step: bool
    #: The type of the weights that are sent in 16 bits.
    autocast_dtype: torch.dtype | None
    #: How the tensors are divided, in the terms of torch's DTensor.
    device_mesh: Any
    placements: Any

    def fetch(self, split: SplitTensor, is_needed_exactly: bool = False) -> Tensor: ...

    def prepare_for_writes(self) -> None: ...

    def free_unused(self) -> None: ...


class SplitTensor:
    """Takes over `tensor`, whose values are now the ranks' shards, until `restore`."""

    #: Whether the user's code can hold views of the whole copy, which must then be kept up to date.
    has_users_views = True

    def __init__(
        self, tensor: Tensor, shard: Tensor, key: Key, name: str, source: Source, placeholder: Tensor | None
    ) -> None:
        self.shard = shard
        self.key = key
        self.is_gradient = key[2] > 0
        self.name = name
        self.shape = tensor.shape
        self.source = source
        self._tensor = weakref.ref(tensor)
        self._plain_class = type(tensor)
        self.placeholder = _placeholder_like(tensor) if placeholder is None else placeholder
        #: It may travel in 16 bits if its layer gives it to autocast, and no step has used it in another way.
        self.is_for_autocast = False
        self.is_needed_exactly = False
        #: Grows whenever the shard or the gathered values may have been changed.
        self.changes = 0
        #: Entries of state dicts that nobody has touched yet.
        self._entries: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

        self.whole: Tensor | None = None
        #: That of the values in the shards when the copy was made. None if the copy began with a write.
        self._checksum: int | None = None
        #: The shards may have changed since.
        self.is_stale = False
        #: The copy must last until the ranks next sync.
        self.is_kept = False
        self.was_used_in_step = False
        #: `zero_` has been called, and needs no copy.
        self.is_zeroed = False
        self._was_rebound = False
        self._uses_at_rest = 0
        self._running_operations = 0

        #: While the block computes: the gathered buffer, and the tensor's version at the start.
        self._gathered: Tensor | None = None
        self._is_rounded = False
        self._version = 0

        _set_data(tensor, self.placeholder)
        SPLIT_OF[tensor] = self
        self._update_class(tensor)

    def local(self) -> Tensor:
        """This rank's rows, to read or to write."""
        self.is_stale = self.whole is not None
        self.changes += 1
        self.source.prepare_for_writes()
        return self.shard

    def restore(self, values: Tensor) -> None:
        """Make the tensor an ordinary one again. `values` are its whole values, where it is to stay."""
        if self.whole is not None and self.whole.device == values.device:  # someone may hold a view of it
            values = self.whole.copy_(values)
        for tensor in (self._tensor(), *self._entries.values()):
            if tensor is not None:
                self._make_plain(tensor, values)

    def _make_plain(self, tensor: Tensor, values: Tensor) -> None:
        set_class(tensor, self._plain_class if tensor is self._tensor() else Tensor)
        _set_data(tensor, values)
        self._entries.pop(id(tensor), None)
        del SPLIT_OF[tensor]

    def _update_class(self, tensor: Tensor) -> None:
        if self._is_rounded:
            cls = rounded_class(self._plain_class, self.placeholder.device.type, self.source.autocast_dtype)
        else:
            cls = watching_class(self._plain_class, in_block=self._gathered is not None)
        set_class(tensor, cls)

    # While its block computes

    def enter_block(self, gathered: Tensor, is_rounded: bool) -> None:
        tensor = self._tensor()
        if tensor is None or self._gathered is not None:
            return
        if self.whole is None:
            _set_data(tensor, gathered)
            self._is_rounded = is_rounded
        else:
            self.changes += 1
            self.was_used_in_step |= self.source.in_step
            self._refresh(lambda: self.source.fetch(self) if is_rounded else gathered)
            if not self._was_rebound:  # the backward pass may read the buffer, and must see what was written in place
                _get_data(gathered).copy_(self.whole)
        self._gathered = gathered
        self._version = torch_private.version(tensor)
        self._update_class(tensor)

    def leave_block(self) -> None:
        tensor = self._tensor()
        if tensor is None or self._gathered is None:
            return
        if torch_private.version(tensor) != self._version:
            self.make_whole()
            self._notice_rebinding(tensor)
        self._gathered = None
        self._is_rounded = False
        if self.whole is None:
            with torch_private.without_torch_function():
                _set_data(tensor, self.placeholder)
        else:
            self.changes += 1
        self._update_class(tensor)

    # The whole copy

    def make_whole(self) -> Tensor:
        """The whole copy, which is made if there is none, and is the tensor's memory from then on."""
        tensor = self._tensor()
        self.was_used_in_step |= self.source.in_step
        with torch_private.plain_computation():
            if self.whole is not None:
                self._refresh(lambda: self.source.fetch(self))
            elif self._is_rounded and self._gathered is not None:
                self._attach(self.source.fetch(self, is_needed_exactly=True), is_written=False)
            elif self._gathered is not None and tensor is not None:
                self._attach(_get_data(tensor).clone(), torch_private.version(tensor) != self._version)
            elif self.is_zeroed:
                self._attach(self.placeholder.new_zeros(self.shape), is_written=True)
            else:
                self._attach(self.source.fetch(self), is_written=False)
        assert self.whole is not None
        return self.whole

    def _attach(self, values: Tensor, is_written: bool) -> None:
        self.whole = values
        self._checksum = None if is_written else checksum(values)
        self.is_stale = self.is_zeroed = self._is_rounded = False
        self.source.touched[self.key] = self
        if (tensor := self._tensor()) is not None:
            _set_data(tensor, values)
            self._uses_at_rest = torch_private.use_count(tensor)

    def _refresh(self, current: Callable[[], Tensor]) -> None:
        if self.is_stale and self.written_checksum() is None:
            self.update(current())
        self.is_stale = False

    def update(self, values: Tensor) -> None:
        """The shards now hold `values`."""
        assert self.whole is not None
        self.whole.copy_(values.detach())
        self._checksum = checksum(self.whole)
        self.is_stale = False

    def _rebind(self, values: Tensor) -> None:
        """Give the tensor other memory. Views of the old values keep them, as they would on one device."""
        if (values.shape, values.dtype) != (self.shape, self.shard.dtype):
            raise ConfigurationError(
                f"{self.name} is sharded as {list(self.shape)} {self.shard.dtype}, and cannot become "
                f"{list(values.shape)} {values.dtype} during the run. Do that before the run, assign a new "
                "nn.Parameter, or use strategy='zero2'."
            )
        known = None if self.is_stale else self._checksum
        self._attach(_get_data(values).to(self.placeholder.device), is_written=True)
        self._checksum = known  # the old values may come back, and then nothing was written
        self.was_used_in_step |= self.source.in_step
        # A backward pass that waits needs the old values, so the shards must keep them.
        self._was_rebound = self.source.in_step and torch.is_grad_enabled()
        self.is_kept |= self._was_rebound

    def _notice_rebinding(self, tensor: Tensor) -> None:
        """`set_` and the like give a tensor other memory."""
        if self.whole is not None and not (values := _get_data(tensor)).is_set_to(self.whole):
            _set_data(tensor, self.whole)  # in case the new ones are refused
            self._rebind(values)

    def zero(self) -> None:
        if self.whole is None:
            self.is_zeroed = True
            self.source.touched[self.key] = self
        else:
            self.make_whole().zero_()

    def written_checksum(self) -> int | None:
        """The checksum of this rank's values, if they have been changed."""
        if self.whole is None:
            return 0 if self.is_zeroed else None
        present = checksum(self.whole)
        return None if present == self._checksum else present

    @property
    def is_in_use(self) -> bool:
        """Whether an operation, a view or an autograd graph refers to the whole copy."""
        if self._running_operations or self._gathered is not None:
            return True
        if self.whole is None or not self.has_users_views:
            return False
        tensor = self._tensor()
        if tensor is not None and torch_private.use_count(tensor) > self._uses_at_rest:
            return True
        return torch_private.tensors_sharing_memory(self.whole) > (1 if tensor is None else 2)

    def forget_writes(self) -> None:
        """They have been merged into the shards."""
        self.is_zeroed = self.was_used_in_step = self._was_rebound = False

    def free(self) -> None:
        self.forget_writes()
        self.whole = self._checksum = None
        self.is_stale = self.is_kept = False
        self.source.touched.pop(self.key, None)
        if (tensor := self._tensor()) is not None:
            _set_data(tensor, self.placeholder)

    # Uses

    @staticmethod
    @contextmanager
    def all_whole(tensors: list[Tensor]) -> Iterator[None]:
        """Inside, these are ordinary tensors with their whole values."""
        pairs = [(tensor, SPLIT_OF[tensor]) for tensor in tensors]
        for _, split in pairs:
            split._running_operations += 1
        try:
            if any(split.whole is None for _, split in pairs):
                pairs[0][1].source.free_unused()
            for tensor, split in pairs:
                split._begin_operation(tensor)
            yield
        finally:
            for tensor, split in pairs:
                split._end_operation(tensor)

    def _begin_operation(self, tensor: Tensor) -> None:
        whole = self.make_whole()
        if tensor is self._tensor():
            set_class(tensor, self._plain_class)
        else:
            self._make_plain(tensor, whole)

    def _end_operation(self, tensor: Tensor) -> None:
        self._running_operations -= 1
        if tensor is self._tensor():
            self._update_class(tensor)
            self._notice_rebinding(tensor)

    def assign(self, tensor: Tensor, values: Tensor) -> None:
        """`tensor.data = values`. An entry of a state dict then no longer stands for the weight."""
        if tensor is self._tensor():
            self._rebind(values)
        else:
            self._make_plain(tensor, values)

    def lazy_view(self, cls: type) -> Tensor:
        """A tensor that takes no memory until it is touched, and is then an ordinary view of the weight."""
        entry = self.placeholder.detach()
        set_class(entry, cls)
        SPLIT_OF[entry] = self
        self._entries[id(entry)] = entry
        return entry

    def as_dtensor(self) -> Any:
        mesh, placements = self.source.device_mesh, self.source.placements
        stride = torch.empty(self.shape, device="meta").stride()
        return DTensor.from_local(self.local(), mesh, placements, shape=self.shape, stride=stride)

    def keep_view(self, view: Tensor) -> None:
        """Move a view of the gathered buffer to the whole copy."""
        if self._gathered is not None and view.untyped_storage() is self._gathered.untyped_storage():
            whole = _get_data(self._gathered).clone() if self._was_rebound else self.make_whole()
            _set_data(view, whole.as_strided(view.shape, view.stride(), view.storage_offset()))

    def alias(self) -> Tensor:
        """What `data` and `detach` return."""
        if self.whole is None and self._gathered is None:
            self.source.free_unused()
        return _get_data(self.make_whole())


def _placeholder_like(tensor: Tensor) -> Tensor:
    """It takes no memory. Code that goes round torch's operations to read it gets NaN, and not a plausible number."""
    with torch_private.plain_computation():
        return tensor.new_full((), float("nan")).expand(tensor.shape)
