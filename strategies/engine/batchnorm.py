"""`Trainer(sync_batchnorm=True)`: batch statistics over all ranks, for the length of a run."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from fulmen.strategies.common.errors import ConfigurationError

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@contextmanager
def synchronized_batchnorm(module: nn.Module) -> Iterator[None]:
    """Inside, each BatchNorm layer is a SyncBatchNorm that shares its parameters and its statistics."""
    replaced = []
    for path, child in module.named_modules(remove_duplicate=False):
        if not isinstance(child, _BATCH_NORMS):
            continue
        if type(child).forward is not nn.BatchNorm1d.forward:
            raise ConfigurationError(
                f"sync_batchnorm would drop the forward method of {path}, a {type(child).__name__}. Leave the "
                "argument out, and convert such layers with their own library's function."
            )
        parent_path, _, name = path.rpartition(".")
        replaced.append((module.get_submodule(parent_path), name, child))
    for parent, name, child in replaced:
        setattr(parent, name, nn.SyncBatchNorm.convert_sync_batchnorm(child))
    try:
        yield
    finally:
        for parent, name, child in replaced:
            setattr(parent, name, child.train(getattr(parent, name).training))
