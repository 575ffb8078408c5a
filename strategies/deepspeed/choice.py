"""Which built-in strategy and which precision a config's settings mean."""

from typing import Any

from fulmen.strategies.base import Strategy
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.ddp import DDPStrategy
from fulmen.strategies.deepspeed.config import Settings, ZeroSettings
from fulmen.strategies.engine.precision import Precision
from fulmen.strategies.fsdp import FSDPStrategy
from fulmen.strategies.offload import OffloadStrategy
from fulmen.strategies.sharded import ShardedStrategy

_SECTIONS = {"16": "fp16", "bf16": "bf16"}


def choose_precision(settings: Settings, asked: Precision) -> Precision:
    """DeepSpeed computes in 16 bits and steps float32 values, whether the Trainer says "mixed" or "true".

    Stages 1 and 2 do that with master weights. Under the others, the stored weights are the float32 values.
    """
    bits = asked.name.partition("-")[0]
    wanted = {name for name, enabled in settings.formats.items() if enabled} | ({bits} - {"32"})
    if len(wanted) > 1 or settings.formats.get(bits) is False:
        flags = [f"{_SECTIONS[name]}.enabled={flag}" for name, flag in settings.formats.items() if flag is not None]
        raise ConfigurationError(
            f"DeepSpeed: the config's {' and '.join(flags)} does not go with precision={asked.name!r}. Choose one "
            'format, or set enabled to "auto".'
        )
    if not wanted & _SECTIONS.keys():
        return asked
    return Precision(f"{wanted.pop()}-{'true' if settings.zero.stage in (1, 2) else 'mixed'}")


def choose_built_in(zero: ZeroSettings, precision: Precision, ranks: int) -> Strategy:
    if zero.offload == "nvme":
        if ranks > 1:
            raise ConfigurationError(
                f"DeepSpeed: offload to 'nvme' runs on one device, but {ranks} were asked for. Use devices=1, or "
                "offload to 'cpu' (strategy='deepspeed_stage_3_offload')."
            )
        return OffloadStrategy(to=str(zero.nvme_path))
    if zero.stage == 0:
        if zero.reduce_dtype is not None:
            raise ConfigurationError("DeepSpeed: a 16-bit communication_data_type needs stage 1 or more.")
        return DDPStrategy()
    options: dict[str, Any] = {"reduce_dtype": zero.reduce_dtype, "cpu_offload": zero.offload == "cpu"}
    if zero.bucket_elements is not None:
        element_bytes = precision.weight_dtype.itemsize if precision.weight_dtype else 4
        options["bucket_cap_mb"] = zero.bucket_elements * element_bytes / 2**20
    if zero.stage == 3:
        return FSDPStrategy(**options)
    return ShardedStrategy(zero.stage, master_weights=precision.name in ("bf16-true", "16-true"), **options)
