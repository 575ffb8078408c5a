"""YAML configs, `LightningCLI` and the `fulmen` command."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    # Imported on first use, because `fulmen inspect` and `fulmen export` work without jsonargparse.
    if name[0].isupper() or name in ("instantiate_class", "__all__"):
        return getattr(importlib.import_module("fulmen.cli.lightning_cli"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
