"""Every key of a ds_config.json, sorted into those that are read, those that are needless and those refused."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fulmen.strategies.common.errors import ConfigurationError, suggest


class Refused(NamedTuple):
    """A key that changes the result or the memory in a way that Fulmen has not."""

    remedy: str = "Leave it out."
    #: The values that ask for nothing. By default, those that switch it off.
    neutral: tuple[Any, ...] = ()

    def allows(self, value: Any) -> bool:
        return value in (*self.neutral, None, "auto") if self.neutral else _is_off(value)


#: config.py or optimizers.py reads it.
READ = "read"
#: It tunes DeepSpeed's own engine or what that prints, and changes no result.
NEEDLESS = "needless"


def _all(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


def _with_prefixed(kind: Any, names: str) -> dict[str, Any]:
    return {prefix + name: kind for name in names.split() for prefix in ("", "stage3_")}


_RECOMPUTE = Refused("To recompute activations, pass activation_checkpointing_policy='auto' to the strategy.")
_OFFLOAD = {
    **_all(READ, "device nvme_path"),
    **_all(NEEDLESS, "pin_memory buffer_count buffer_size max_in_cpu pipeline pipeline_read pipeline_write fast_init"),
    "ratio": Refused("All of the state is offloaded, or none.", (1,)),
    "super_offload": Refused(),
    "cpuadam_cores_perc": NEEDLESS,
}
_ZERO = {
    **_all(READ, "stage reduce_bucket_size cpu_offload cpu_offload_param cpu_offload_params"),
    "offload_optimizer": _OFFLOAD,
    "offload_param": _OFFLOAD,
    **_all(NEEDLESS, "overlap_comm contiguous_gradients reduce_scatter allgather_partitions allgather_bucket_size"),
    **_all(NEEDLESS, "sub_group_size round_robin_gradients use_multi_rank_bucket_allreduce cpu_offload_use_pin_memory"),
    **_all(NEEDLESS, "ignore_unused_parameters memory_efficient_linear load_from_fp32_weights elastic_checkpoint"),
    **_all(NEEDLESS, "legacy_stage1 override_module_apply log_trace_cache_warnings enable_sanity_checks leaf_module"),
    **_all(NEEDLESS, "parameter_alignment compute_grad_norm pipeline_loading_checkpoint"),
    **_all(NEEDLESS, "save_muon_momentum_buffer_in_memory retain_gpu_grad_partition_until_step"),
    **_with_prefixed(NEEDLESS, "prefetch_bucket_size param_persistence_threshold model_persistence_threshold"),
    **_with_prefixed(NEEDLESS, "max_live_parameters max_reuse_distance module_granularity_threshold"),
    **_with_prefixed(NEEDLESS, "gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save"),
    **_with_prefixed(NEEDLESS, "use_all_reduce_for_fetch_params allgather_sequential"),
    "zero_hpz_partition_size": Refused("Use FSDPStrategy(sharding_strategy='HYBRID_SHARD').", (0, 1)),
    "mics_shard_size": Refused("Use FSDPStrategy(device_mesh=(replicas, shards)).", (-1,)),
    **_all(Refused(), "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients"),
    **_all(Refused(), "mics_hierarchical_params_gather zenflow reflow"),
}
_BF16 = {
    "enabled": READ,
    "immediate_grad_update": NEEDLESS,
    "check_grad_overflow": Refused("Use Trainer(skip_nonfinite=True)."),
    **_all(Refused(), "bf16_master_weights_and_grads bf16_optimizer_states"),
}
KEYS = {
    **_all(READ, "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping"),
    "communication_data_type": READ,
    "zero_optimization": _ZERO,
    "optimizer": {**_all(READ, "type params"), "legacy_fusion": NEEDLESS},
    "scheduler": _all(READ, "type params"),
    "bf16": _BF16,
    "bfloat16": _BF16,
    "fp16": {
        **_all(READ, "enabled loss_scale initial_scale_power loss_scale_window min_loss_scale"),
        **_all(READ, "hysteresis consecutive_hysteresis"),
        "auto_cast": NEEDLESS,
        "fp16_master_weights_and_grads": Refused(),
    },
    "activation_checkpointing": {
        **_all(_RECOMPUTE, "partition_activations cpu_checkpointing"),
        **_all(NEEDLESS, "contiguous_memory_optimization synchronize_checkpoint_boundary number_checkpoints profile"),
    },
    **_all(NEEDLESS, "aio steps_per_print wall_clock_breakdown memory_breakdown dump_state timers log_level"),
    **_all(NEEDLESS, "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer disable_allgather checkpoint"),
    **_all(NEEDLESS, "prescale_gradients gradient_predivide_factor sparse_gradients"),
    **_all(NEEDLESS, "disable_python_gc graph_harvesting"),
    "gradient_allreduce_op": Refused("Gradients are always averaged over the ranks.", ("mean",)),
    "managed_gradient_accumulation": Refused("To accumulate by hand, use manual optimization.", (True,)),
    "sequence_parallel_size": Refused(neutral=(1,)),
    **_all(Refused(), "seq_parallel_communication_data_type use_data_before_expert_parallelism datastates"),
    **_all(Refused("Pass a logger to the Trainer."), "tensorboard wandb comet csv_monitor"),
    **_all(Refused("Use Trainer(profiler='pytorch'), or ThroughputMonitor."), "flops_profiler comms_logger"),
    **_all(Refused("Use the bf16 or fp16 section, or Trainer(precision=...)."), "amp torch_autocast"),
    "data_types": Refused("For gradients in float32, use strategy='zero2' or 'fsdp' with precision='bf16-mixed'."),
    "dataloader_drop_last": Refused("Give drop_last to the DataLoader."),
    "compile": Refused("Use torch.compile on the module."),
    "tensor_parallel": Refused("Use ModelParallelStrategy."),
    **_all(Refused(), "pipeline expert_parallel hybrid_engine autotuning elasticity eigenvalue nebula"),
    **_all(Refused(), "compression_training quantize_training weight_quantization sparse_attention"),
    **_all(Refused(), "curriculum_learning data_efficiency progressive_layer_drop"),
}


def check_keys(section: Any, known: Mapping[str, Any] = KEYS, path: str = "") -> None:
    """Raise for the first key that is not known, or that asks for something refused."""
    if not isinstance(section, Mapping):
        where = path.rstrip(".") or "the config"
        raise ConfigurationError(f"DeepSpeed: {where} is {section!r}. Give a mapping of keys and values.")
    for key, value in section.items():
        kind = known.get(key)
        if kind is None:
            raise ConfigurationError(f"DeepSpeed: the key '{path}{key}' is not known. {suggest(key, known)}")
        if isinstance(kind, Refused) and not kind.allows(value):
            raise ConfigurationError(f"DeepSpeed: Fulmen has no {path}{key}={value!r}. {kind.remedy}")
        if isinstance(kind, Mapping) and value is not None:
            check_keys(value, kind, f"{path}{key}.")


def _is_off(value: Any) -> bool:
    if isinstance(value, Mapping):
        return _is_off(value["enabled"]) if "enabled" in value else all(map(_is_off, value.values()))
    return not value or value == "auto"
