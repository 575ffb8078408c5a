"""From `Trainer(strategy=...)` and the other hardware arguments to a configured Strategy."""

import copy
import pkgutil
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

from lightning_utilities.core.rank_zero import rank_zero_warn

from fulmen.strategies.base import Strategy
from fulmen.strategies.comm import allocation, rendezvous
from fulmen.strategies.comm.cluster import World
from fulmen.strategies.comm.devices import Devices, Hardware, choose_hardware, is_automatic
from fulmen.strategies.common.errors import ConfigurationError, require_choice
from fulmen.strategies.ddp import DDPStrategy
from fulmen.strategies.engine.precision import Precision
from fulmen.strategies.plugins import Plugins


def _build(name: str, **options: Any) -> Strategy:
    """A strategy whose class is imported on first use."""
    return pkgutil.resolve_name(f"fulmen.strategies:{name}")(**options)


def _deepspeed(stage: int, offload: str | None = None) -> Strategy:
    return _build(
        "DeepSpeedStrategy",
        stage=stage,
        offload_optimizer=offload is not None,
        offload_parameters=offload is not None and stage == 3,
        offload_optimizer_device=offload or "cpu",
        offload_params_device=offload or "cpu",
    )


_DDP = {"ddp": "popen", "ddp_spawn": "spawn", "ddp_fork": "fork", "ddp_notebook": "fork"}
STRATEGIES: dict[str, Callable[[], Strategy]] = {
    "single_device": Strategy,
    "zero1": partial(_build, "ShardedStrategy", stage=1),
    **dict.fromkeys(("zero2", "ddp_sharded"), partial(_build, "ShardedStrategy")),
    **dict.fromkeys(("fsdp", "zero3"), partial(_build, "FSDPStrategy")),
    "offload": partial(_build, "OffloadStrategy"),
    "zero2_offload": partial(_build, "ShardedStrategy", cpu_offload=True),
    **dict.fromkeys(("fsdp_offload", "fsdp_cpu_offload"), partial(_build, "FSDPStrategy", cpu_offload=True)),
    "deepspeed": partial(_deepspeed, 2),
    **{f"deepspeed_stage_{stage}": partial(_deepspeed, stage) for stage in (1, 2, 3)},
    **{f"deepspeed_stage_{stage}_offload": partial(_deepspeed, stage, "cpu") for stage in (1, 2, 3)},
    "deepspeed_stage_3_offload_nvme": partial(_deepspeed, 3, "nvme"),
    **{
        name + suffix: partial(DDPStrategy, start_method=start_method)
        for name, start_method in _DDP.items()
        for suffix in ("", "_find_unused_parameters_true", "_find_unused_parameters_false")
    },
}
#: Lightning's names that Fulmen does not have, by prefix, and what to use instead.
_REPLACED = {"fsdp_native": "fsdp", "dp": "ddp", "ddp2": "ddp", "horovod": "ddp"}


class _TrainerSettings(NamedTuple):
    """What a Trainer or a Fabric writes into its strategy."""

    hardware: Hardware
    precision: str
    timeout: timedelta | None
    plugins: Plugins = Plugins()


def choose_strategy(
    strategy: str | Strategy,
    accelerator: str,
    devices: Devices,
    num_nodes: int,
    precision: str | int | None,
    timeout: timedelta | None = None,
    plugins: Any = None,
) -> Strategy:
    chosen = Plugins.of(strategy.own_plugins.given if isinstance(strategy, Strategy) else None, plugins)
    if chosen.precision is not None and precision is not None and Precision(precision).name != chosen.precision:
        raise ConfigurationError(f"precision={precision!r}, but a plugin asks for {chosen.precision!r}. Leave one out.")
    launched = rendezvous.joined_world() or chosen.launcher.world()
    hardware = choose_hardware(accelerator, devices, num_nodes, launched)
    chosen.launcher.configure(hardware)
    allocation.warn_of_launch(hardware, launched, is_automatic(devices))
    if strategy == "auto":
        strategy = _automatic_name(hardware, launched)
    if isinstance(strategy, str):
        strategy = _by_name(strategy)
    if not isinstance(strategy, Strategy):
        raise ConfigurationError(f"strategy={strategy!r} is not valid. Give a name or a fulmen.strategies.Strategy.")
    return _configured(
        strategy, _TrainerSettings(hardware, Precision(chosen.precision or precision).name, timeout, chosen)
    )


def in_place_of(present: Strategy, strategy: Strategy | str) -> Strategy:
    """Another strategy, or "auto", for the Trainer that has the `present` one."""
    settings, _ = vars(present)["_configured_with"]
    if isinstance(strategy, str):
        strategy = _by_name("ddp" if present.is_distributed else "single_device")
    return _configured(strategy, settings)


def _automatic_name(hardware: Hardware, launched: World | None) -> str:
    if hardware.world_size > 1:
        return "ddp"
    if launched is not None and launched.size > 1:
        if launched.local_size == len(hardware.devices):
            return "ddp"
        if not (launched.store_path or rendezvous.joined_world()):
            rank_zero_warn(
                f"{launched.size} processes were launched, but with devices=1 each of them trains alone. "
                "Use devices='auto' to train one model together."
            )
    return "single_device"


def _configured(strategy: Strategy, settings: _TrainerSettings) -> Strategy:
    """`strategy` with these settings; or a copy of it, if an earlier Trainer relies on the object having others."""
    earlier, timeout_as_built = vars(strategy).get("_configured_with", (settings, strategy.timeout))
    if earlier != settings:
        strategy = copy.copy(strategy)
        strategy.timeout = timeout_as_built
    strategy.plugins = settings.plugins
    strategy.configure(settings.hardware, Precision(settings.precision))
    strategy.timeout = settings.timeout or strategy.timeout
    vars(strategy)["_configured_with"] = settings, timeout_as_built
    return strategy


def _by_name(name: str) -> Strategy:
    for prefix, replacement in _REPLACED.items():
        if name == prefix or name.startswith(prefix + "_"):
            raise ConfigurationError(f"Fulmen has no strategy={name!r}. Use strategy={replacement!r}.")
    require_choice("strategy", name, ["auto", *STRATEGIES])
    return STRATEGIES[name]()
