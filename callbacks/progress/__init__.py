"""Progress bars: their base class, and the ones that draw with tqdm and with Rich."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    """Lightning's package of this path has the bars themselves."""
    if name not in ("ProgressBar", "RichProgressBar", "TQDMProgressBar"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("fulmen.callbacks"), name)
