"""A candidate as arguments for the Trainer, which keep the number of samples in an update."""

import inspect
import math
import os
import re
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from fulmen.planner.candidates import Candidate
from fulmen.strategies import Strategy
from fulmen.strategies.registry import STRATEGIES
from fulmen.trainer import Trainer

_DEVICES_PER_NODE = 8


@dataclass(frozen=True)
class UpdateSize:
    """The global batch of the run that was asked about."""

    #: The samples of one rank's batch, or 1 if that is not known.
    batch_size: int
    samples: int
    #: False under manual optimization.
    accumulates: bool
    #: The Trainer has `global_batch_size`, which need not divide evenly among the ranks.
    is_dealt_out: bool

    def split(self, candidate: Candidate) -> tuple[int, int]:
        """The batch size and the accumulation that give `samples`, or else that come nearest."""
        largest, ranks = candidate.batch_size or self.batch_size, candidate.data_ranks
        if not self.accumulates:
            return min(largest, math.ceil(self.samples / ranks)), 1
        size = next(iter(self.exact_sizes(largest, ranks)), largest)
        return size, math.ceil(self.samples / (size * ranks))

    def exact_sizes(self, largest: int, ranks: int) -> list[int]:
        """The batch sizes that can give `samples` on so many data ranks, falling from `largest`."""
        ranks = 1 if self.is_dealt_out else ranks
        return [size for size in range(largest, 0, -1) if self.samples % (size * ranks) == 0]


def update_size(trainer: Trainer, batch_size: int, ranks: int, is_manual: bool) -> UpdateSize:
    batch_size = max(batch_size, 1)
    samples = batch_size * trainer.accumulate_grad_batches * Candidate(trainer.strategy, ranks).data_ranks
    given = trainer.global_batch_size
    return UpdateSize(batch_size, given or samples, accumulates=not is_manual, is_dealt_out=given is not None)


def trainer_arguments(trainer: Trainer, candidate: Candidate, accumulate: int, on_cpu: bool) -> str:
    """Those that must differ from `trainer`'s, as Python after `import fulmen as L`."""
    arguments = {"strategy": strategy_text(candidate.with_its_policy(trainer.strategy))}
    if candidate.ranks != trainer.world_size:
        per_node = trainer.num_devices if trainer.num_nodes > 1 else candidate.ranks if on_cpu else _DEVICES_PER_NODE
        devices = candidate.ranks if candidate.ranks <= per_node else math.gcd(candidate.ranks, per_node)
        arguments["devices"] = str(devices)
        if candidate.ranks > devices or trainer.num_nodes > 1:
            arguments["num_nodes"] = str(candidate.ranks // devices)
    if trainer.global_batch_size is None and accumulate != trainer.accumulate_grad_batches:
        arguments["accumulate_grad_batches"] = str(accumulate)
    return ", ".join(f"{name}={text}" for name, text in arguments.items())


def strategy_text(strategy: Strategy) -> str:
    """Its name if it has one. Otherwise its class, with the arguments that are not the defaults."""
    kind, settings = type(strategy), _settings(strategy)
    if strategy.label in STRATEGIES:
        named = STRATEGIES[strategy.label]()
        if type(named) is kind and _settings(named) == settings:
            return repr(strategy.label)
    try:
        defaults = _settings(kind())
    except (TypeError, ValueError):  # It needs arguments.
        defaults = {name: parameter.default for name, parameter in _parameters(kind).items()}
    changed = [f"{name}={_as_code(value)}" for name, value in settings.items() if value != defaults.get(name)]
    prefix = "L.strategies." if kind.__module__.startswith("fulmen.") else ""
    return f"{prefix}{kind.__name__}({', '.join(changed)})"


def _parameters(kind: type) -> dict[str, inspect.Parameter]:
    constructors = (vars(base)["__init__"] for base in kind.__mro__[:-1] if "__init__" in vars(base))
    return {name: found for init in constructors for name, found in inspect.signature(init).parameters.items()}


def _settings(strategy: Strategy) -> dict[str, Any]:
    """The arguments of its constructor, as far as it keeps them. The Trainer gives the device and the timeout."""
    kept = {**vars(strategy), "state_dict_type": "sharded" if strategy.saves_folders else "full"}
    kept["save_distributed_checkpoint"] = kept.pop("saves_folders", False)
    del kept["device"]
    if "_configured_with" in kept:
        kept["timeout"] = kept["_configured_with"][1]
    if strategy.offloading is not None:
        kept["to"] = "cpu" if strategy.offloading.folder is None else os.fspath(strategy.offloading.folder)
    settings = {name: kept[name] for name in _parameters(type(strategy)) if name in kept}
    return settings | dict(strategy.ddp_options if "ddp_options" in kept and "config" not in kept else {})


def _as_code(value: Any) -> str:
    """Classes and functions go by their names."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_as_code(item)}" for key, item in value.items()) + "}"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(_as_code, value))) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_code, value)) + "]"
    if isinstance(value, tuple) and len(value) > 1:
        return "(" + ", ".join(map(_as_code, value)) + ")"
    if isinstance(value, timedelta):
        return repr(value).removeprefix("datetime.")
    if type(value).__repr__ is object.__repr__ and not callable(value):
        return f"{type(value).__name__}(...)"
    if type(value).__module__.startswith("torch.distributed.tensor.parallel"):
        # A style prints each layout inside a tuple, which its constructor would not take.
        return re.sub(r"\((\w+\([^()]*\)),\)", r"\1", repr(value))
    return getattr(value, "__name__", None) or repr(value)
