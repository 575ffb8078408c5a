"""What the user is told when the ranks' copies of a weight cannot be what one device would have."""

from collections.abc import Iterable

from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import nn

DRIFTED = (
    "The ranks' copies of {names} differ, so the result is not that of one device, and a checkpoint holds only rank "
    "0's. Give every rank the same learning rate and the same changes to gradients and weights. Keep values that "
    "belong to one rank in a buffer with persistent=False."
)
NOT_ON_ALL_RANKS = (
    "Only some ranks have {names}, so their models differ. Add, prune or parametrize layers on every rank: what they "
    "draw at random is then made equal."
)
STEP_CONFLICT = (
    "The ranks' steps wrote different values to {names}. All ranks go on with the lowest rank's, so the result differs "
    "from that of one device. Compute the values from all ranks' batches (all_gather), or write them before training."
)
HOOK_CONFLICT = (
    "The ranks wrote different values to {names}. All ranks go on with those of the lowest rank that wrote, so the "
    "result may differ from that of one device. Write the same values on every rank, or write on rank 0 alone. Keep "
    "values that belong to one rank in a buffer with persistent=False."
)
MERGED_LATE = (
    "The ranks ran a forward pass with different values of {names}, so this update differs from that of one device. "
    "The copies are equal again now. Call fabric.barrier() on every rank after such a write, to merge it in time."
)
SHARED_MAX_NORM = (
    "An embedding with max_norm shares {names} with another layer, which does not see the rows that other ranks "
    "renormalise in the same step. So the result differs from that of one device. Drop max_norm, and renormalise all "
    "rows in on_train_batch_start."
)
_NAMES_SHOWN = 8


class Notices:
    """Each warning names a tensor only once."""

    def __init__(self, module: nn.Module) -> None:
        #: Fabric keeps its models in a list, whose index means nothing to the user if there is one model.
        self._prefix = "0." if type(module) is nn.ModuleList and len(module) == 1 else ""
        self._given: set[tuple[str, str]] = set()

    def warn(self, message: str, names: Iterable[str]) -> None:
        new = [name for name in names if (message, name) not in self._given]
        self._given.update((message, name) for name in new)
        if new:
            rank_zero_warn(self.fill(message, new))

    def fill(self, message: str, names: list[str]) -> str:
        shown = ", ".join(name.removeprefix(self._prefix) for name in names[:_NAMES_SHOWN])
        rest = len(names) - _NAMES_SHOWN
        return message.format(names=f"{shown} and {rest} more" if rest > 0 else shown)
