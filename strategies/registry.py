"""From `Trainer(strategy=...)` and the other hardware arguments to a configured Strategy."""

from collections.abc import Callable
from functools import partial

from lightning_utilities.core.rank_zero import rank_zero_warn

from fulmen.strategies.base import Strategy
from fulmen.strategies.comm import rendezvous
from fulmen.strategies.comm.cluster import launched_world
from fulmen.strategies.comm.devices import Devices, choose_hardware
from fulmen.strategies.common.errors import ConfigurationError, require_choice
from fulmen.strategies.ddp import DDPStrategy
from fulmen.strategies.engine.precision import Precision
from fulmen.strategies.fsdp import FSDPStrategy
from fulmen.strategies.offload import OffloadStrategy
from fulmen.strategies.sharded import ShardedStrategy

_DDP = {"ddp": "popen", "ddp_spawn": "spawn", "ddp_fork": "fork", "ddp_notebook": "fork"}
STRATEGIES: dict[str, Callable[[], Strategy]] = {
    "single_device": Strategy,
    "zero1": partial(ShardedStrategy, stage=1),
    **dict.fromkeys(("zero2", "ddp_sharded"), ShardedStrategy),
    **dict.fromkeys(("fsdp", "zero3"), FSDPStrategy),
    "offload": OffloadStrategy,
    "zero2_offload": partial(ShardedStrategy, cpu_offload=True),
    **dict.fromkeys(("fsdp_offload", "fsdp_cpu_offload"), partial(FSDPStrategy, cpu_offload=True)),
    **{
        name + suffix: partial(DDPStrategy, start_method=start_method)
        for name, start_method in _DDP.items()
        for suffix in ("", "_find_unused_parameters_true", "_find_unused_parameters_false")
    },
}
#: Lightning's names that Fulmen does not have, by prefix, and what to use instead.
_REPLACED = {"deepspeed_stage_2_offload": "zero2_offload", "deepspeed_stage_3_offload": "fsdp_offload"}
_REPLACED |= {"deepspeed_stage_1": "zero1", "deepspeed_stage_3": "fsdp", "deepspeed": "zero2", "fsdp_native": "fsdp"}
_REPLACED |= {"dp": "ddp", "ddp2": "ddp", "horovod": "ddp"}


def choose_strategy(
    strategy: str | Strategy, accelerator: str, devices: Devices, num_nodes: int, precision: str | int | None
) -> Strategy:
    launched = rendezvous.joined_world() or launched_world()
    hardware = choose_hardware(accelerator, devices, num_nodes, launched)
    if strategy == "auto":
        joins = launched is not None and launched.size > 1 and launched.local_size == len(hardware.devices)
        strategy = "ddp" if joins or hardware.world_size > 1 else "single_device"
        if (
            strategy != "ddp"
            and launched
            and launched.size > 1
            and not (launched.store_path or rendezvous.joined_world())
        ):
            rank_zero_warn(
                f"{launched.size} processes were launched, but with devices=1 each of them trains alone. "
                "Use devices='auto' to train one model together."
            )
    if isinstance(strategy, str):
        strategy = _by_name(strategy)
    if not isinstance(strategy, Strategy):
        raise ConfigurationError(f"strategy={strategy!r} is not valid. Give a name or a fulmen.strategies.Strategy.")
    strategy.configure(hardware, Precision(precision))
    return strategy


def _by_name(name: str) -> Strategy:
    for prefix, replacement in _REPLACED.items():
        if name == prefix or name.startswith(prefix + "_"):
            raise ConfigurationError(f"Fulmen has no strategy={name!r}. Use strategy={replacement!r}.")
    require_choice("strategy", name, ["auto", *STRATEGIES])
    return STRATEGIES[name]()
