"""A weight or a gradient of which each rank stores some rows, and which is whole for whoever uses it.

The user's own Parameter stays in the module. What changes is its memory, and its class, which notices a use:

| While                           | its memory is                    | and its class                  |
|---------------------------------|----------------------------------|--------------------------------|
| its block computes              | FSDP2's gathered buffer          | notices `data` and `detach`    |
| nothing has touched it          | one NaN                          | notices every operation        |
| it has been touched or written  | a whole copy, this rank's alone  | either of those                |

A whole copy is freed as soon as nothing refers to it. If it was written to, it is merged into the shards first.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed import tensor as torch_dtensor
from torch.utils.weak import WeakIdKeyDictionary

from fulmen.strategies.common import torch_private
from fulmen.strategies.common.checksum import checksum
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.tree import leaves, map_leaves

#: The block's number, the weight's number in it, and 0 for the weight itself or the number of one of its gradients.
Key = tuple[int, int, int]

_SPLIT_OF: Any = WeakIdKeyDictionary()
# These reach the tensor itself, whatever its class overrides.
_get_data, _set_data = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
_set_class = vars(object)["__class__"].__set__


class Source(Protocol):
    """Where whole values come from, and who frees them."""

    #: The tensors that have a whole copy on this rank, or a write that waits.
    touched: dict[Key, SplitTensor]
    #: One of the module's steps is running.
    in_step: bool
    #: Grows whenever shards may have changed.
    write_count: int

    def fetch(self, split: SplitTensor) -> Tensor: ...

    def free_unused(self) -> None: ...


class SplitTensor:
    """Takes over `tensor`, whose values are now the ranks' shards, until `restore`."""

    def __init__(self, tensor: Tensor, shard: Tensor, key: Key, name: str, source: Source, like: Any) -> None:
        self.shard = shard
        self.key = key
        self.is_gradient = key[2] > 0
        self.name = name
        self.shape = tensor.shape
        #: torch's DTensor for the weight, which says how it is divided.
        self.like = like
        self._source = source
        self._tensor = weakref.ref(tensor)
        self._plain_class = type(tensor)
        self.placeholder = _placeholder_like(tensor)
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

        #: While the block computes: FSDP2's buffer, and the tensor's version at the start.
        self._gathered: Tensor | None = None
        self._version = 0

        _set_data(tensor, self.placeholder)
        _SPLIT_OF[tensor] = self
        self._update_class(tensor)

    def local(self) -> Tensor:
        """This rank's rows, to read or to write."""
        self.is_stale = self.whole is not None
        self._source.write_count += 1
        return self.shard

    def restore(self, values: Tensor) -> None:
        """Make the tensor an ordinary one again. `values` are its whole values, where it is to stay."""
        if self.whole is not None and self.whole.device == values.device:  # someone may hold a view of it
            values = self.whole.copy_(values)
        for tensor in (self._tensor(), *self._entries.values()):
            if tensor is not None:
                self._make_plain(tensor, values)

    def _make_plain(self, tensor: Tensor, values: Tensor) -> None:
        _set_class(tensor, self._plain_class if tensor is self._tensor() else Tensor)
        _set_data(tensor, values)
        del _SPLIT_OF[tensor]

    def _update_class(self, tensor: Tensor) -> None:
        _set_class(tensor, _with_behaviour(_AtRest if self._gathered is None else _InBlock, self._plain_class))

    # While its block computes

    def enter_block(self, gathered: Tensor) -> None:
        tensor = self._tensor()
        if tensor is None or self._gathered is not None:
            return
        if self.whole is None:
            _set_data(tensor, gathered)
        else:
            self.was_used_in_step |= self._source.in_step
            self._refresh(lambda: gathered)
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
        if self.whole is None:
            _set_data(tensor, self.placeholder)
        self._update_class(tensor)

    # The whole copy

    def make_whole(self) -> Tensor:
        """The whole copy, which is made if there is none, and is the tensor's memory from then on."""
        tensor = self._tensor()
        self.was_used_in_step |= self._source.in_step
        with torch_private.plain_computation():
            if self.whole is not None:
                self._refresh(lambda: self._source.fetch(self))
            elif self._gathered is not None and tensor is not None:
                self._attach(_get_data(tensor).clone(), torch_private.version(tensor) != self._version)
            elif self.is_zeroed:
                self._attach(self.placeholder.new_zeros(self.shape), is_written=True)
            else:
                self._attach(self._source.fetch(self), is_written=False)
        assert self.whole is not None
        return self.whole

    def _attach(self, values: Tensor, is_written: bool) -> None:
        self.whole = values
        self._checksum = None if is_written else checksum(values)
        self.is_stale = self.is_zeroed = False
        self._source.touched[self.key] = self
        if (tensor := self._tensor()) is not None:
            with self._as_plain(tensor):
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

    def rebind(self, values: Tensor) -> None:
        """`tensor.data = values`. Views of the old values keep them, as they would on one device."""
        if (values.shape, values.dtype) != (self.shape, self.shard.dtype):
            raise ConfigurationError(
                f"{self.name} is sharded as {list(self.shape)} {self.shard.dtype}, and cannot become "
                f"{list(values.shape)} {values.dtype} during the run. Do that before the run, assign a new "
                "nn.Parameter, or use strategy='zero2'."
            )
        known = None if self.is_stale else self._checksum
        self._attach(_get_data(values).to(self.placeholder.device), is_written=True)
        self._checksum = known  # the old values may come back, and then nothing was written
        self.was_used_in_step |= self._source.in_step
        # A backward pass that waits needs the old values, so the shards must keep them.
        self._was_rebound = self._source.in_step and torch.is_grad_enabled()
        self.is_kept |= self._was_rebound

    def _notice_rebinding(self, tensor: Tensor) -> None:
        """`set_` and the like give a tensor other memory."""
        if self.whole is not None and not (values := _get_data(tensor)).is_set_to(self.whole):
            self.rebind(values)

    def zero(self) -> None:
        if self.whole is None:
            self.is_zeroed = True
            self._source.touched[self.key] = self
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
        if self.whole is None:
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
        self._source.touched.pop(self.key, None)
        if (tensor := self._tensor()) is not None:
            with self._as_plain(tensor):
                _set_data(tensor, self.placeholder)

    # Uses

    @contextmanager
    def _as_plain(self, tensor: Tensor) -> Iterator[None]:
        outer = type(tensor)
        _set_class(tensor, self._plain_class)
        try:
            yield
        finally:
            _set_class(tensor, outer)

    def state_dict_entry(self) -> Tensor:
        """A tensor that takes no memory until it is touched, and is then an ordinary view of the weight."""
        entry = self.placeholder.detach()
        _set_class(entry, _with_behaviour(_AtRest, Tensor))
        _SPLIT_OF[entry] = self
        self._entries[id(entry)] = entry
        return entry

    def alias(self) -> Tensor:
        """What `data` and `detach` return."""
        if self.whole is None and self._gathered is None:
            self._source.free_unused()
        alias = _get_data(self.make_whole())
        _set_class(alias, _Alias)
        _SPLIT_OF[alias] = self
        return alias


def _placeholder_like(tensor: Tensor) -> Tensor:
    """It takes no memory. Code that goes round torch's operations to read it gets NaN, and not a plausible number."""
    with torch_private.plain_computation():
        return tensor.new_full((), float("nan")).expand(tensor.shape)


# Running an operation

_NEEDS_NO_VALUES = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "__len__", "get_device", "is_same_size"),
    *("is_floating_point", "is_complex", "is_conj", "is_neg", "is_inference", "result_type", "__dir__"),
    *("requires_grad_", "detach_", "register_hook", "register_post_accumulate_grad_hook"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "_has_compatible_shallow_copy_type", "__set__", "__delete__"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
}
_ATTRIBUTES_WITH_VALUES = {"T", "mT", "H", "mH", "real", "imag"}
_CONVERSIONS = {"to", "cpu", "cuda", "float", "double", "half", "bfloat16"}


def _run(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call `function` as if the split tensors among its arguments were ordinary, whole ones."""
    name = getattr(function, "__name__", "")
    if function in (torch.autograd.grad, torch.autograd.backward):
        return _differentiate(function, args, kwargs)
    tensors = leaves((args, kwargs), _AtRest)
    if name in _NEEDS_NO_VALUES or (name == "__get__" and function.__self__.__name__ not in _ATTRIBUTES_WITH_VALUES):  # type: ignore[attr-defined]
        with torch_private.without_torch_function():
            return function(*args, **kwargs)
    if not tensors:  # they are in a container of another kind
        return function(*(list(arg) if isinstance(arg, Sequence) else arg for arg in args), **kwargs)
    splits = [_SPLIT_OF[tensor] for tensor in tensors]
    if args and args[0] is tensors[0] and _changes_nothing(name, function, args, kwargs):
        return args[0]
    if name in ("zero_", "_foreach_zero_") and all(split.is_gradient for split in splits):  # as zero_grad does it
        for split in splits:
            split.zero()
        others = [tensor for tensor in leaves(args, Tensor) if not isinstance(tensor, _AtRest)]
        for tensor in others:
            tensor.zero_()
        return args[0] if name == "zero_" else None
    with _whole(tensors):
        if name == "data_ptr":  # a number keeps no memory alive
            splits[0].is_kept = True
        return function(*args, **kwargs)


@contextmanager
def _whole(tensors: list[Tensor]) -> Iterator[None]:
    """Inside, these are ordinary tensors with their whole values."""
    pairs = [(tensor, _SPLIT_OF[tensor]) for tensor in tensors]
    for _, split in pairs:
        split._running_operations += 1
    try:
        if any(split.whole is None for _, split in pairs):
            pairs[0][1]._source.free_unused()
        for tensor, split in pairs:
            whole = split.make_whole()
            if tensor is split._tensor():
                _set_class(tensor, split._plain_class)
            else:
                del split._entries[id(tensor)]
                split._make_plain(tensor, whole)
        yield
    finally:
        for tensor, split in pairs:
            split._running_operations -= 1
            if tensor is split._tensor():
                _set_class(tensor, split._plain_class)
                try:
                    split._notice_rebinding(tensor)
                finally:
                    split._update_class(tensor)


def _changes_nothing(name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """As in `module.to(module.device)` and `module.load_state_dict(module.state_dict())`, which touch every weight."""
    if name == "copy_" and len(args) > 1:
        return isinstance(args[1], _AtRest) and _SPLIT_OF[args[1]] is _SPLIT_OF[args[0]]
    if name in _CONVERSIONS and len(leaves((args, kwargs), _AtRest)) == 1:
        empty = args[0].new_empty([0] * args[0].dim())
        return function(empty, *args[1:], **kwargs) is empty
    return False


def _differentiate(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A weight whose gradient is asked for is named by its place in the graph, which needs no values."""
    inputs = args[1] if function is torch.autograd.grad else kwargs.get("inputs")
    fills_zeros = kwargs.get("materialize_grads")  # torch does not do this for edges
    args, kwargs = map_leaves((tuple(args), kwargs), _AtRest, torch_private.gradient_edge)
    if not fills_zeros:
        return function(*args, **kwargs)
    gradients = function(*args, **kwargs | {"materialize_grads": False, "allow_unused": True})
    return tuple(torch.zeros_like(x) if found is None else found for x, found in zip(inputs, gradients, strict=True))  # type: ignore[arg-type]


# The classes


class _Behaviour:
    """Version 0.1.0 showed DTensors, so the parts of that interface which read a tensor are here."""

    __slots__ = ()

    def to_local(self, **_: Any) -> Tensor:
        return _SPLIT_OF[self].local()

    def full_tensor(self, **_: Any) -> Tensor:
        return self.clone()  # type: ignore[attr-defined]

    @property
    def device_mesh(self) -> Any:
        return _SPLIT_OF[self].like.device_mesh

    @property
    def placements(self) -> Any:
        return _SPLIT_OF[self].like.placements


class _Alias(_Behaviour, Tensor):
    """An ordinary view of a whole copy. Whatever is made from it is a plain Tensor."""

    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    def detach(self) -> Tensor:  # nn.Parameter insists that this keeps the class
        alias = Tensor.detach(self)
        _set_class(alias, _Alias)
        _SPLIT_OF[alias] = _SPLIT_OF[self]
        return alias

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(Tensor.detach(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._plain().__deepcopy__(memo)

    def _plain(self) -> Tensor:
        plain = Tensor.detach(self).requires_grad_(self.requires_grad)
        return torch.nn.Parameter(plain, self.requires_grad) if isinstance(self, torch.nn.Parameter) else plain


class _Managed(_Behaviour):
    """What a split tensor does both inside and outside its block."""

    __slots__ = ()

    @property
    def data(self) -> Tensor:
        return _alias_of(self)

    @data.setter
    def data(self, values: Tensor) -> None:
        if values is not self:
            _assign(self, values.data if isinstance(values, _Managed) else values)

    def __repr__(self) -> str:
        return _as_ordinary(self, "__repr__")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _as_ordinary(self, "__reduce_ex__", protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _as_ordinary(self, "__deepcopy__", memo)


class _InBlock(_Managed):
    """Operations run at full speed. The buffer is about to be freed, so it is not handed out."""

    __slots__ = ()

    def detach(self) -> Tensor:
        # Compiled graphs and activation checkpointing detach what they save, and write to none of it.
        if torch.compiler.is_compiling() or torch_private.is_in_backward():
            return super().detach()  # type: ignore[misc]
        return _alias_of(self)

    def numpy(self, **options: Any) -> Any:
        return _as_ordinary(self, "numpy", **options)


class _AtRest(_Managed):
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _run_uncompiled(function, args, kwargs or {})

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        """So that code which asks `isinstance(weight, DTensor)` still learns that it is sharded."""
        return torch_dtensor.DTensor

    def detach(self) -> Tensor:
        if torch_private.is_called_by_state_dict():  # which must not fetch the whole model
            return _SPLIT_OF[self].state_dict_entry()
        return _alias_of(self)


@cache
def _with_behaviour(behaviour: type, plain_class: type) -> type:
    return type("DTensor" if behaviour is _AtRest else plain_class.__name__, (behaviour, plain_class), {})


_run_uncompiled = torch.compiler.disable(_run)


@torch.compiler.disable
def _alias_of(tensor: Any) -> Tensor:
    return _SPLIT_OF[tensor].alias()


@torch.compiler.disable
def _assign(tensor: Any, values: Tensor) -> None:
    split = _SPLIT_OF[tensor]
    if tensor is split._tensor():
        split.rebind(values)
    else:  # an entry of a state dict, which goes its own way
        del split._entries[id(tensor)]
        split._make_plain(tensor, values)


@torch.compiler.disable
def _as_ordinary(tensor: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    with _whole([tensor]):
        return getattr(tensor, method)(*args, **kwargs)
