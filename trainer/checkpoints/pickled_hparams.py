"""Hyperparameters that only pickle can store, in a file that Fulmen still opens without running code.

Libraries read such objects from `hyper_parameters` with `torch.load(weights_only=False)`, so they must be there. Those
keys are written last, after `MARKER`. A reader that runs no code stops at the marker, and takes the other
hyperparameters from a second copy.
"""

import copy
import io
import os
import pickle
import struct
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from fulmen.checkpoints import omegaconf_types
from fulmen.checkpoints.safe_types import Converted, KeyPath
from fulmen.utilities import AttributeDict, as_dict, is_settings_object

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


def torch_is_told_to_unpickle() -> bool:
    """Lightning's users set this variable where they cannot reach the call, to pass `weights_only=False`."""
    return os.environ.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "").lower() in ("1", "y", "yes", "true")


def move_behind_marker(content: dict[str, Any], converted: Converted, original: dict[str, Any]) -> None:
    """`content` is what `converted` has made of the checkpoint `original`."""
    for key in KEYS:
        pickled = _names_under(key, converted.unsafe)
        configs = {}
        if content["fulmen"].get("pickles_hparams") and key in content:
            names = original[key].keys() - _names_under(key, converted.tensors)
            configs = {name: original[key][name] for name in names if _loses_its_class(original[key][name])}
            configs = {name: copy.deepcopy(value) for name, value in configs.items() if can_be_pickled(value)}
        if pickled or configs:
            content[MARKER] = None
            stored = content.pop(key)
            plain = {name: value for name, value in stored.items() if name not in pickled}
            content["fulmen"].setdefault("plain_hparams", {})[key] = plain
            content["fulmen"].setdefault("pickled_configs", []).extend((key, name) for name in configs)
            content[key] = {**stored, **configs}


def _names_under(key: str, paths: Collection[KeyPath]) -> set[Any]:
    return {where[1] for where in paths if len(where) > 1 and where[0] == key}


def _loses_its_class(value: Any) -> bool:
    """Whether `value` is or holds a dataclass or a mapping of the user's, which the plain copy has as a dict."""
    if type(value) in (list, tuple):
        return any(map(_loses_its_class, value))
    if type(value) in (dict, OrderedDict, defaultdict, Counter, AttributeDict, Namespace):
        return any(map(_loses_its_class, as_dict(value).values()))
    return is_settings_object(value) and not omegaconf_types.is_config(value)


def before_marker(pickled: bytes) -> bytes:
    """The pickle of a checkpoint, ended where its marker is. Without a marker, all of it."""
    start, marker, _ = pickled.rpartition(_PICKLED_MARKER)
    return start + pickle.SETITEMS + pickle.STOP if marker else pickled


def finish_reading(content: dict[str, Any]) -> None:
    """Give `content` its usual keys, whether or not the reader has stopped at the marker."""
    section = content.get("fulmen", {})
    configs = section.pop("pickled_configs", [])
    if MARKER in content:  # These have come as they were, so no conversion is to be undone.
        del content[MARKER]
        section["conversions"] = [entry for entry in section["conversions"] if tuple(entry[0][:2]) not in configs]
    for key, plain in section.pop("plain_hparams", {}).items():
        content.setdefault(key, plain)
