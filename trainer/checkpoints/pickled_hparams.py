"""Hyperparameters that only pickle can store, in a file that Fulmen still opens without running code.

Libraries read such objects from `hyper_parameters` with `torch.load(weights_only=False)`, so they must be there. Those
keys are written last, after `MARKER`. A reader that runs no code stops at the marker, and takes the other
hyperparameters from a second copy.
"""

import io
import pickle
import struct
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from fulmen.checkpoints.safe_types import KeyPath

KEYS = ("hyper_parameters", "datamodule_hyper_parameters")
MARKER = "fulmen_pickles_follow"
_PICKLED_MARKER = pickle.BINUNICODE + struct.pack("<I", len(MARKER)) + MARKER.encode()


class _Trial(pickle.Pickler):
    def persistent_id(self, obj: Any) -> int | None:
        """A tensor's values are skipped. A sharded weight, or a hook of the strategy, means nothing outside the run."""
        if isinstance(obj, Tensor):
            if type(obj) in (Tensor, nn.Parameter, nn.UninitializedParameter) and not obj.is_meta:
                return 0
        elif not str(type(obj).__module__).startswith("fulmen.strategies."):
            return None
        raise pickle.PicklingError


def can_be_pickled(value: Any) -> bool:
    try:
        _Trial(io.BytesIO(), protocol=2).dump(value)  # torch's protocol
    except Exception:  # An object's own `__reduce__` may raise anything.
        return False
    return True


def move_behind_marker(content: dict[str, Any], unsafe: Collection[KeyPath]) -> None:
    """`unsafe` says where in `content` the objects are."""
    pickled = {key: {where[1] for where in unsafe if len(where) > 1 and where[0] == key} for key in KEYS}
    if not any(pickled.values()):
        return
    content[MARKER] = None
    plain = content["fulmen"]["plain_hparams"] = {}
    for key in filter(pickled.get, KEYS):
        content[key] = content.pop(key)
        plain[key] = {name: value for name, value in content[key].items() if name not in pickled[key]}


def before_marker(pickled: bytes) -> bytes:
    """The pickle of a checkpoint, ended where its marker is. Without a marker, all of it."""
    start, marker, _ = pickled.rpartition(_PICKLED_MARKER)
    return start + pickle.SETITEMS + pickle.STOP if marker else pickled


def finish_reading(content: dict[str, Any]) -> None:
    """Give `content` its usual keys, whether or not the reader has stopped at the marker."""
    content.pop(MARKER, None)
    for key, plain in content.get("fulmen", {}).pop("plain_hparams", {}).items():
        content.setdefault(key, plain)
