"""Lightning's DeepSpeedStrategy. It reads its settings, and takes the parts of the built-in strategy that they mean."""

import logging
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import nn
from torch.optim import Optimizer

from fulmen.strategies.base import Strategy
from fulmen.strategies.comm.devices import Hardware
from fulmen.strategies.comm.mesh import MeshSizes
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.fit_setup import FitSetup, TrainerSettings
from fulmen.strategies.common.members import Absent
from fulmen.strategies.deepspeed import batches, optimizers
from fulmen.strategies.deepspeed.choice import choose_built_in, choose_precision
from fulmen.strategies.deepspeed.config import Settings, load_config, read_settings
from fulmen.strategies.deepspeed.scaler import ConfiguredLossScaler
from fulmen.strategies.distributed import DistributedStrategy
from fulmen.strategies.engine.layout import Layout
from fulmen.strategies.engine.parts import Parts
from fulmen.strategies.engine.precision import Precision
from fulmen.strategies.engine.run_state import RunState

#: What the loops and the planner read of a strategy, and what is therefore taken from the built-in one.
_TRAITS = ("label", "sharding", "offloading", "ddp_options", "needs_fillers", "saves_folders", "streams_checkpoints")


class DeepSpeedStrategy(DistributedStrategy):
    """ZeRO as Lightning's arguments or a `config` describe it. docs/deepspeed.md says what becomes of each setting.

    `config` is a dict, or the path of a ds_config.json. It takes the place of the arguments that come before it.
    """

    DEEPSPEED_ENV_VAR = "PL_DEEPSPEED_CONFIG_PATH"
    deepspeed_engine = Absent("No engine of DeepSpeed's runs. Use the module, trainer.optimizers and trainer.scaler.")

    def __init__(
        self,
        *,
        zero_optimization: bool = True,
        stage: int = 2,
        offload_optimizer: bool = False,
        offload_parameters: bool = False,
        offload_optimizer_device: str = "cpu",
        offload_params_device: str = "cpu",
        nvme_path: str = "/local_nvme",
        reduce_bucket_size: float | None = None,
        logging_batch_size_per_gpu: str | int | None = "auto",
        partition_activations: bool = False,
        cpu_checkpointing: bool = False,
        config: str | os.PathLike[str] | dict[str, Any] | None = None,
        loss_scale: float = 0,
        initial_scale_power: int = 16,
        loss_scale_window: int = 1000,
        hysteresis: int = 2,
        min_loss_scale: float = 1,
        exclude_frozen_parameters: bool = False,
        # The rest tune DeepSpeed's own engine, and are needless.
        remote_device: str | None = None,
        params_buffer_count: int = 5,
        params_buffer_size: float = 1e8,
        max_in_cpu: float = 1e9,
        optimizer_buffer_count: int = 4,
        block_size: int = 2**20,
        queue_depth: int = 8,
        single_submit: bool = False,
        overlap_events: bool = True,
        thread_count: int = 1,
        pin_memory: bool = False,
        sub_group_size: float = 1e12,
        contiguous_gradients: bool = True,
        overlap_comm: bool = True,
        allgather_partitions: bool = True,
        reduce_scatter: bool = True,
        allgather_bucket_size: float = 2e8,
        zero_allow_untested_optimizer: bool = True,
        logging_level: int = logging.WARNING,
        contiguous_memory_optimization: bool = False,
        synchronize_checkpoint_boundary: bool = False,
        load_full_weights: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.exclude_frozen_parameters = exclude_frozen_parameters
        zero: dict[str, Any] = {"stage": stage if zero_optimization else 0}
        zero["reduce_bucket_size"] = "auto" if reduce_bucket_size is None else reduce_bucket_size
        if offload_optimizer and zero_optimization:
            zero["offload_optimizer"] = {"device": offload_optimizer_device, "nvme_path": nvme_path}
        if offload_parameters and zero_optimization:
            zero["offload_param"] = {"device": offload_params_device, "nvme_path": nvme_path}
        recomputing = {"partition_activations": partition_activations, "cpu_checkpointing": cpu_checkpointing}
        by_arguments = {
            "zero_optimization": zero,
            "activation_checkpointing": recomputing,
            "train_micro_batch_size_per_gpu": logging_batch_size_per_gpu or "auto",
        }
        config = os.environ.get(self.DEEPSPEED_ENV_VAR) if config is None else config
        #: It may be changed until the run starts.
        self.config = by_arguments if config is None else load_config(config)
        self._fp16_defaults = {
            "loss_scale": loss_scale,
            "initial_scale_power": initial_scale_power,
            "loss_scale_window": loss_scale_window,
            "hysteresis": hysteresis,
            "min_loss_scale": min_loss_scale,
        }
        self._settings = self._read_config()
        offload = self._settings.zero.offload
        if zero["stage"] not in (2, self._stage) or ("offload_optimizer" in zero and offload == "none"):
            rank_zero_warn(
                f"DeepSpeed: the config has stage {self._stage} and offload to {offload!r}. That is used, and not the "
                "strategy's arguments. Leave those out."
            )
        self._built_in: Strategy | None = None
        self._chosen_for: object = None
        #: The settings that a Trainer has taken over. None under Fabric.
        self._given_to_trainer: Settings | None = None

    @property
    def zero_stage_3(self) -> bool:
        return self._stage == 3

    @property
    def provides_optimizer(self) -> bool:  # type: ignore[override]
        return bool(self.config.get("optimizer"))

    def configure(self, hardware: Hardware, precision: Precision) -> None:
        self._settings = self._read_config()
        super().configure(hardware, choose_precision(self._settings, precision))
        wanted = self._settings.zero, hardware, self.precision.name
        if wanted != self._chosen_for:  # Otherwise it stays, since it may hold a sharded module between two runs.
            self._built_in = choose_built_in(self._settings.zero, self.precision, self.world.size)
            self._chosen_for = wanted
        self._chosen.precision, self._chosen.device = self.precision, self.device
        for trait in _TRAITS:
            setattr(self, trait, getattr(self._chosen, trait))

    def adjust_trainer(self, trainer: TrainerSettings) -> None:
        batches.apply_clipping(self._settings, trainer)
        batches.apply_accumulation(self._settings, trainer, self.world.size, None)
        self._given_to_trainer = self._settings

    def connect(self, model: nn.Module | None = None) -> None:
        super().connect(model)
        self.configure(self.hardware, self.precision)  # The script may have changed `config`.

    def building(self) -> AbstractContextManager[None]:
        return self._chosen.building()

    def build_optimizers(self, fit: FitSetup) -> tuple[list[Optimizer], list[Any]]:
        settings = self._settings
        if settings != self._given_to_trainer:
            self.adjust_trainer(fit.trainer)
        if (settings.batch_size or settings.micro_batch_size) and (loader := fit.training_loader()) is not None:
            batches.apply_loader(settings, fit.trainer, self.world.size, loader)
        return optimizers.build_optimizers(settings, self.module, fit)

    def setup_optimizers(self, optimizers: list[Optimizer], manual: bool | None = None) -> None:
        if manual or self._given_to_trainer is None:
            self._refuse_what_the_loop_decides()
        super().setup_optimizers(optimizers, manual)
        if self.scaler is not None and not isinstance(self.scaler, ConfiguredLossScaler):
            self.scaler = ConfiguredLossScaler(self._settings.loss_scale, self.scaler.unscales)

    def run_step(self, step: Callable[..., Any], *args: Any) -> Any:
        with self._parts.placement.forward_pass():  # Offload to disk needs it.
            return super().run_step(step, *args)

    def layout_for(self, module: nn.Module, optimizers: list[Optimizer], ranks: int, rank: int = 0) -> Layout:
        return self._chosen.layout_for(module, optimizers, ranks, rank)

    def _mesh_sizes(self, ranks: int) -> MeshSizes:
        return self._chosen._mesh_sizes(ranks)

    def _build_parts(self, run: RunState) -> Parts:
        return self._chosen._build_parts(run)

    @property
    def _chosen(self) -> Strategy:
        assert self._built_in is not None, "configure comes first"
        return self._built_in

    @property
    def _stage(self) -> int:
        return self._settings.zero.stage

    def _read_config(self) -> Settings:
        settings = read_settings(self.config, self._fp16_defaults)
        optimizers.check_types(settings)
        return settings

    def _refuse_what_the_loop_decides(self) -> None:
        settings = self._settings
        smallest_update = (settings.micro_batch_size or settings.batch_size or 0) * self.world.size
        asked: dict[str, object] = {
            "gradient_clipping": settings.clipping,
            "gradient_accumulation_steps": (settings.accumulation or 1) > 1,
            "train_batch_size": (settings.batch_size or 0) > smallest_update,
        }
        if self._given_to_trainer is None:
            asked |= {"optimizer": settings.optimizer, "scheduler": settings.scheduler}
        if keys := [key for key, value in asked.items() if value]:
            raise ConfigurationError(
                f"DeepSpeed: the config has {keys}, but under Fabric and manual optimization your own code makes the "
                "update. Take them out of the config, and do that there."
            )
