"""`Trainer(sync_batchnorm=True)`: batch statistics over all ranks, for the length of a run."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@contextmanager
def synchronized_batchnorm(module: nn.Module) -> Iterator[None]:
    """Stand-ins share the layers' parameters and statistics, and afterwards the user's own layers come back."""
    replaced = [
        (parent, name, child)
        for parent in module.modules()
        for name, child in parent.named_children()
        if isinstance(child, _BATCH_NORMS)
    ]
    for parent, name, child in replaced:
        setattr(parent, name, nn.SyncBatchNorm.convert_sync_batchnorm(child))
    try:
        yield
    finally:
        for parent, name, child in replaced:
            setattr(parent, name, child.train(getattr(parent, name).training))
