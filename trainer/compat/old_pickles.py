"""Keeps the module paths of version 0.1.0 importable, because pickles name each class by its module.

When a class that a pickle may name moves or is renamed, point its row at the new place. If its old module still
exists, Python never asks this table: put an alias into that module instead, as `Published` in `fulmen.metrics`.
"""

import pkgutil
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class Placeholder(dict[Any, Any]):
    """Takes the place of a class that is gone. It keeps the pickled attributes and items, and does nothing.

    The `__setstate__` of the object that held it reads what it needs, and drops it.
    """


PLACEHOLDER = "fulmen.compat.old_pickles:Placeholder"

#: For each module that is gone, its names and where they are today.
MOVED = {
    # Parts of a pickled strategy
    "fulmen.strategies.cluster": {"World": "fulmen.strategies.comm.cluster:World"},
    "fulmen.strategies.group": {
        "Group": PLACEHOLDER,
        "OutOfStepError": "fulmen.strategies.comm.group:OutOfStepError",
    },
    "fulmen.strategies.hardware": {"Hardware": "fulmen.strategies.comm.devices:Hardware"},
    "fulmen.strategies.masters": {"Masters": PLACEHOLDER},
    "fulmen.strategies.precision": {"Precision": "fulmen.strategies.engine.precision:Precision"},
    "fulmen.strategies.reducer": {"Scratch": PLACEHOLDER},
    "fulmen.strategies.scaler": {"LossScaler": "fulmen.strategies.engine.scaler:LossScaler"},
    "fulmen.strategies.shards": {
        "Shard": "fulmen.strategies.engine.shards:Shard",
        "Slicing": PLACEHOLDER,
    },
    # Parts of a pickled callback, Trainer or Fabric
    "fulmen.callbacks.progress_bar": {
        "TQDMProgressBar": "fulmen.callbacks.progress.tqdm_progress:TQDMProgressBar",
        "_Pass": PLACEHOLDER,
    },
    "fulmen.callbacks.subnetworks": {"Layout": PLACEHOLDER},
    "fulmen.config_parser": {
        "AnyLogger": "fulmen.cli.parser:AnyLogger",
        "LightningArgumentParser": "fulmen.cli.parser:LightningArgumentParser",
        "_construct": "fulmen.cli.building:construct",
        "_refuse": "fulmen.cli.parser:refuse_value",
    },
    "fulmen.config_saving": {"SaveConfigCallback": "fulmen.cli.save_config:SaveConfigCallback"},
    "fulmen.config_yaml": {
        "ConfigError": "fulmen.cli.yaml_io:ConfigError",
        "FreeText": "fulmen.cli.quoting:FreeText",
        "Quoted": "fulmen.cli.quoting:Quoted",
    },
    "fulmen.fabric_data": {"Batches": PLACEHOLDER},
    "fulmen.fabric_models": {"Misfits": "fulmen.fabric.state:IncompatibleKeys", "Models": PLACEHOLDER},
    "fulmen.fabric_proxies": {"unwrap": "fulmen.optim.proxy:unwrap"},
    "fulmen.schedulers": {"SchedulerConfig": "fulmen.optim.schedulers:SchedulerConfig"},
    # What `load_activations` and `trainer.plan` return
    "fulmen.callbacks.capture_reader": {
        "Activations": "fulmen.callbacks.rows.reader:Activations",
        "Column": "fulmen.callbacks.rows.reader:Column",
        "_Stored": "fulmen.callbacks.rows.passes:StoredBatch",
    },
    "fulmen.plan_report": {"Plan": "fulmen.planner.report:Plan"},
    "fulmen.strategies.footprint": {"Footprint": "fulmen.planner.simulate:Footprint"},
    # Exceptions that scripts catch, and the function that an installed `fulmen` script calls
    "fulmen.checkpoint_io": {
        "CheckpointError": "fulmen.checkpoints.io:CheckpointError",
        "DamagedCheckpointError": "fulmen.checkpoints.io:DamagedCheckpointError",
    },
    "fulmen.command": {"main": "fulmen.cli.main:main"},
    "fulmen.nonfinite": {"NonFiniteError": "fulmen.optim.nonfinite:NonFiniteError"},
    "fulmen.strategies.launch": {"WorkerError": "fulmen.strategies.comm.launch:WorkerError"},
    "fulmen.strategies.signals": {"Interrupted": "fulmen.strategies.comm.signals:Interrupted"},
}


class _MovedModules(Loader):
    def exec_module(self, module: ModuleType) -> None:
        for name, new_path in MOVED[module.__name__].items():
            setattr(module, name, pkgutil.resolve_name(new_path))


def find_spec(name: str) -> ModuleSpec | None:
    """How to build the module `name`, if it is in the table."""
    return ModuleSpec(name, _MovedModules()) if name in MOVED else None
