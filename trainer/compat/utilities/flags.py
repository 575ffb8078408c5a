"""Lightning's private constants about the environment, which libraries import. Each is worked out from its name."""

import importlib.util
import operator
import re
import sys

from lightning_utilities import compare_version

from fulmen.strategies.comm.cluster import is_interactive

_PACKAGE_NAMES = {"comet": "comet_ml", "tensorboardx": "tensorboardX", "jsonargparse_signatures": "jsonargparse"}
#: Fulmen drives none of these, whether or not it is installed.
_UNUSABLE = ("xla", "tpu", "hpu", "ipu", "apex", "horovod", "fairscale", "bitsandbytes", "transformer_engine")


def evaluate(name: str) -> bool | None:
    """The value of a name such as `_RICH_AVAILABLE` or `_TORCH_GREATER_EQUAL_2_4`. None for any other name."""
    name = name.lower()
    if match := re.fullmatch(r"_(\w+)_available", name):
        package = _PACKAGE_NAMES.get(match[1], match[1])
        return package not in _UNUSABLE and importlib.util.find_spec(package) is not None
    if match := re.fullmatch(r"_(\w+?)_greater_equal_(\d+(?:_\d+)*)", name):
        package, parts = match[1], match[2].split("_")
        if package == "python":
            return sys.version_info >= tuple(map(int, parts))
        return compare_version(package, operator.ge, ".".join(parts), use_base_version=True)
    return {"_is_windows": sys.platform == "win32", "_is_interactive": is_interactive()}.get(name)
