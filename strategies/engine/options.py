"""The strategies' arguments, and the settings that their parts and the planner read."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from fulmen.strategies.common.blocks import Policy, find_blocks
from fulmen.strategies.common.errors import ConfigurationError, reject_unknown

#: Arguments of Lightning's strategies that Fulmen's do not have, and what to use instead.
_ABSENT_ARGUMENTS = {
    **dict.fromkeys(("accelerator", "parallel_devices"), "Give accelerator and devices to the Trainer."),
    **dict.fromkeys(("mixed_precision", "precision"), "Give precision to the Trainer."),
    **dict.fromkeys(("stage", "master_weights"), "It belongs to ShardedStrategy."),
    "model_averaging_period": "Gradients are averaged at every update. Leave it out.",
    "activation_checkpointing": "Use activation_checkpointing_policy={Block}.",
    "use_orig_params": "Parameters always keep their names, shapes and identity.",
}
#: Options of torch's FSDP for which True asks for what always holds.
_ALWAYS_TRUE = ("use_orig_params", "limit_all_gathers", "sync_module_states")


def reject_other_arguments(cls: type, unknown: dict[str, object]) -> None:
    # Lightning's default for the absent ones is None.
    given = [name for name, value in unknown.items() if value is not None or name not in _ABSENT_ARGUMENTS]
    asked = [name for name in given if not (name in _ALWAYS_TRUE and unknown[name] is True)]
    reject_unknown(cls, asked, _ABSENT_ARGUMENTS)


@dataclass(frozen=True)
class ShardingOptions:
    #: ZeRO stage 1: every rank keeps all gradients, and they are reduced once an update.
    keeps_whole_gradients: bool
    bucket_bytes: float
    #: The type in which gradients travel, if it is not theirs.
    reduce_dtype: torch.dtype | None
    master_weights: bool
    cpu_offload: bool
    #: Full sharding: the weights of the blocks are split too.
    shards_weights: bool = False
    reshard_after_forward: bool = True


def require_reduce_dtype(reduce_dtype: object) -> None:
    if reduce_dtype not in (None, torch.bfloat16, torch.float16):
        raise ConfigurationError(f"reduce_dtype={reduce_dtype!r} is not valid. Give torch.bfloat16 or torch.float16.")


def read_cpu_offload(cpu_offload: object) -> bool:
    """Lightning also takes torch's CPUOffload object."""
    return bool(getattr(cpu_offload, "offload_params", cpu_offload))


@dataclass(frozen=True)
class OffloadOptions:
    #: None for host memory.
    folder: Path | None
    blocks: Policy
    resident_blocks: int
    offload_activations: bool
    micro_batches: int

    def largest_block(self, module: nn.Module, nbytes_of: Callable[[Iterable[Tensor]], int]) -> tuple[nn.Module, int]:
        """The block and its bytes. In a model without blocks, each layer counts as one."""
        sizes = {block: nbytes_of(block.parameters()) for block in find_blocks(module, self.blocks, "blocks")}
        if not sizes:
            sizes = {layer: nbytes_of(layer.parameters(recurse=False)) for layer in module.modules()}
        largest = max(sizes, key=sizes.__getitem__)
        return largest, sizes[largest]

    def limits(self, block_bytes: int, tensor_bytes: int) -> tuple[int, int]:
        """The bytes that stay loaded on the device and on the host, given the largest block and the largest tensor."""
        # An optimizer works on several tensors of a weight's size at once.
        return self.resident_blocks * block_bytes, self.resident_blocks * max(block_bytes, 2 * tensor_bytes)
