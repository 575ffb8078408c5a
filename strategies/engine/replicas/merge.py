"""Making one value of what several ranks have written to their copies of a tensor."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.checksum import checksum, row_checksums

#: The changes to a tensor of up to this size are found by element, and those to a larger one by row.
_BY_ELEMENT_BYTES = 2**14


class Report(NamedTuple):
    """What a rank knows of its copy of a tensor."""

    shape: tuple[int, ...]
    dtype: str
    checksum: int
    #: The checksum before the write, if it is known.
    checksum_before: int | None
    #: 0 if nothing points to a write, 1 if one is possible, and 2 if it is certain.
    evidence: int
    #: A step has written, and not only a hook.
    by_step: bool
    #: The rank can tell which elements or rows it has changed.
    has_snapshot: bool


def writers_of(reports: list[Report]) -> list[int]:
    """The ranks that have written, in order."""
    known = [report.checksum_before for report in reports if report.checksum_before is not None]
    if len(set(known)) == 1:
        return [rank for rank, report in enumerate(reports) if report.checksum != known[0]]
    strongest = max(report.evidence for report in reports)
    return [rank for rank, report in enumerate(reports) if report.evidence == strongest]


class Snapshot:
    """Enough of a tensor's values to tell later where it has changed, and where this rank's loss depended on it."""

    def __init__(self, tensor: Tensor) -> None:
        self._shape = tensor.shape
        self._by_row = tensor.nbytes > _BY_ELEMENT_BYTES and tensor.dim() > 1
        self._before = self._summary(tensor).clone()
        #: The elements or rows that have had a gradient on this rank, if that is being watched.
        self._used: Tensor | None = None
        self._hook: RemovableHandle | None = None

    def fits(self, tensor: Tensor) -> bool:
        return tensor.shape == self._shape and tensor.device == self._before.device

    def as_units(self, tensor: Tensor) -> Tensor:
        """A matrix with one row for each element or row that is told apart."""
        return tensor.detach().reshape(len(tensor) if self._by_row else tensor.numel(), -1)

    def changed(self, tensor: Tensor) -> Tensor:
        return (self._summary(tensor) != self._before).nonzero()[:, 0]

    def watch_gradient(self, tensor: Tensor) -> None:
        """This rank's loss may depend on values that only another rank has written."""
        if self._used is None:
            self._used = torch.zeros_like(self._before, dtype=torch.bool)
            self._hook = tensor.register_hook(self._note_gradient) if tensor.requires_grad else None

    def _note_gradient(self, gradient: Tensor | None) -> None:
        # A sparse one covers only rows that were looked up.
        if gradient is not None and self._used is not None and not gradient.is_sparse and self.fits(gradient):
            self._used |= self.as_units(gradient).any(1).bool()

    def relied_on(self, changed: Tensor) -> Tensor:
        """The elements or rows that this rank has `changed`, or may have computed with."""
        used = torch.ones_like(self._before, dtype=torch.bool) if self._used is None else self._used
        return used.index_fill(0, changed, True).nonzero()[:, 0]

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    def _summary(self, tensor: Tensor) -> Tensor:
        return row_checksums(tensor) if self._by_row else tensor.detach().flatten()


@torch.no_grad()
def unite(tensor: Tensor, snapshot: Snapshot, group: Group) -> bool:
    """Give every rank all ranks' changes, the lowest rank's last. True if this rank had computed with other values."""
    local = snapshot.as_units(tensor)
    changed = snapshot.changed(tensor)
    changes = group.gather((changed, local[changed]), "merging weights")
    relied_on = snapshot.relied_on(changed)
    values_relied_on = local[relied_on]
    united = snapshot.as_units(tensor.data)
    for indices, values in reversed(changes):
        united[indices.to(tensor.device)] = values.to(tensor.device)
    if not tensor.is_contiguous():  # `united` may be a copy.
        tensor.data.copy_(united.view(tensor.shape))
    return not _is_close(united[relied_on], values_relied_on)


@torch.no_grad()
def overwrite(tensor: Tensor, source: int, must_agree: bool, group: Group) -> bool:
    """Give every rank the copy of rank `source`. True if this rank's copy `must_agree` with that, and did not."""
    before = tensor.detach().clone() if must_agree and group.rank != source else None
    group.broadcast_tensors([tensor], source)
    return before is not None and not _is_close(tensor.detach(), before)


def describe(tensor: Tensor) -> tuple[tuple[int, ...], str, int]:
    """The first three fields of a Report. They are equal for equal copies."""
    return tuple(tensor.shape), str(tensor.dtype), checksum(tensor)


def _is_close(first: Tensor, second: Tensor) -> bool:
    """Whether they differ by no more than rounding, as after adding noise and subtracting it again."""
    if not first.is_floating_point() or first.numel() == 0:
        return torch.equal(first, second)
    tolerance = 4 * torch.finfo(first.dtype).eps
    scale = first.abs().max().nan_to_num(0, 0).item()
    return torch.allclose(first, second, tolerance, tolerance * scale, equal_nan=True)
