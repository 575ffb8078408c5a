"""The table of Lightning's paths, against Lightning's own source."""

import ast
import importlib
import importlib.util
import json
import pickle
from pathlib import Path

import pytest

import fulmen as L
from fulmen.compat.paths import PATHS
from fulmen.strategies.errors import ConfigurationError

OTHER_HARDWARE = {"XLAAccelerator", "XLACheckpointIO", "XLAPrecision", "XLAProfiler", "_XLALauncher"}
OTHER_VENDORS = {"BitsandbytesPrecision", "TransformerEnginePrecision", "LitLogger"}
SERVING = {"ServableModule", "ServableModuleValidator"}
INTERNALS = {"Collective", "SingleDeviceCollective", "TorchCollective", "_runif_reasons"}
INTERNALS |= {"_MultiProcessingLauncher", "_SubprocessScriptLauncher", "LayerSync"}

WALK = """
import importlib, json
from fulmen.compat.absent import StandIn

raising = set()
for spellings, names in json.load(open("names.json")):
    for name in names:
        first, *others = (getattr(importlib.import_module(module), name) for module in spellings)
        assert all(other is first for other in others), (spellings, name)
        if isinstance(first, StandIn):
            raising.add(name)
json.dump(sorted(raising), open("raising.json", "w"))
"""


def lightning_modules():
    """Each public module's path and syntax tree. Nothing is imported."""
    spec = importlib.util.find_spec("lightning") or pytest.skip("needs Lightning")
    root = Path(spec.origin).parent
    for file in sorted(root.rglob("*.py")):
        parts = file.relative_to(root).with_suffix("").parts
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        if parts[:1] != ("data",) and not any(part.startswith("_") for part in parts):
            yield ".".join(("lightning", *parts)), file


def spellings(module):
    old = module.replace("lightning.pytorch", "pytorch_lightning").replace("lightning.fabric", "lightning_fabric")
    return [module, old, module.replace("lightning.pytorch", "lightning").replace("lightning", "fulmen", 1)]


def exported(file):
    """A package's `__all__`."""
    assignments = [node for node in ast.parse(file.read_text()).body if isinstance(node, ast.Assign)]
    lists = [ast.literal_eval(node.value) for node in assignments if ast.unparse(node.targets[0]) == "__all__"]
    return [name for names in lists for name in names if name != "__version__"]


def test_every_exported_name_imports_and_only_these_raise(start):
    names = [(spellings(module), exported(file)) for module, file in lightning_modules() if file.stem == "__init__"]
    assert sum(len(listed) for _, listed in names) > 150
    Path("names.json").write_text(json.dumps(names))
    start("-m", "fulmen", "run", "-c", WALK).finish()
    raising = set(json.loads(Path("raising.json").read_text()))
    assert raising == OTHER_HARDWARE | OTHER_VENDORS | SERVING | INTERNALS


def test_every_module_and_class_of_lightning_imports_under_fulmen():
    missing = []
    for module, file in lightning_modules():
        ours = importlib.import_module(spellings(module)[2])
        classes = [node.name for node in ast.parse(file.read_text()).body if isinstance(node, ast.ClassDef)]
        missing += [f"{module}.{name}" for name in classes if not name.startswith("_") and not hasattr(ours, name)]
    assert missing == []


def test_every_row_leads_to_something():
    modules = {path: importlib.import_module(f"fulmen.{path}".rstrip(".")) for path in PATHS}
    assert [(path, name) for path, row in PATHS.items() for name in row if not hasattr(modules[path], name)] == []


def test_a_name_is_found_where_code_takes_it_from():
    from fulmen.core.saving import get_filesystem
    from fulmen.fabric.utilities.throughput import ThroughputMonitor
    from fulmen.utilities.distributed import rank_zero_only
    from fulmen.utilities.imports import _NO_SUCH_PACKAGE_AVAILABLE, _TORCH_GREATER_EQUAL_2_4, _TORCH_GREATER_EQUAL_99_0

    assert rank_zero_only is L.utilities.rank_zero_only and get_filesystem(".").isdir(".")
    assert ThroughputMonitor is not L.callbacks.throughput_monitor.ThroughputMonitor is L.callbacks.ThroughputMonitor
    assert (_TORCH_GREATER_EQUAL_2_4, _TORCH_GREATER_EQUAL_99_0, _NO_SUCH_PACKAGE_AVAILABLE) == (True, False, False)
    assert not hasattr(L, "ModelCheckpoint")
    with pytest.raises(ImportError):  # Libraries tell Lightning 1.x by this.
        from fulmen.loggers import LightningLoggerBase  # noqa: F401


def test_an_absent_name_imports_and_raises_with_the_alternative_when_used():
    from fulmen.accelerators import XLAAccelerator
    from fulmen.fabric.utilities.init import _materialize_meta_tensors
    from fulmen.loggers import NeptuneLogger

    class Subclass(NeptuneLogger):
        def __init__(self, logger: NeptuneLogger | None = None):
            pass

    assert not isinstance(L.loggers.CSVLogger("."), NeptuneLogger) and not XLAAccelerator.is_available()
    assert pickle.loads(b"cfulmen.loggers.neptune\nNeptuneLogger\n.") is NeptuneLogger
    for use in (NeptuneLogger, Subclass, lambda: NeptuneLogger.LOGGER_JOIN_CHAR):
        with pytest.raises(ConfigurationError, match=r"Fulmen has no NeptuneLogger\. Subclass Logger"):
            use()
    with pytest.raises(ConfigurationError, match="private to Lightning"):
        _materialize_meta_tensors()
