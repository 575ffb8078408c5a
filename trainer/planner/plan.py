"""`Trainer.plan`: one step of a copy without weights is traced, and replayed under every strategy."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import Dataset

from fulmen.checks.call import check_type
from fulmen.checks.findings import enforce
from fulmen.datamodule import DataModule
from fulmen.module import Module
from fulmen.planner.advice import MOST_DEVICES, Advisor, possible_choices
from fulmen.planner.choices import name_of
from fulmen.planner.report import Plan, read_size
from fulmen.planner.trace import StepTracer
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError, require_choice, require_int
from fulmen.strategies.common.torch_private import unwrap_compiled

if TYPE_CHECKING:
    from fulmen.trainer import Trainer


def make_plan(
    trainer: Trainer, model: Any, batch: Any, datamodule: Any, devices: int | None, budget: Any, accelerator: str | None
) -> Plan:
    module, device = unwrap_compiled(model)[0], trainer.strategy.device
    enforce(check_type("model", module, Module))
    if isinstance(batch, DataModule):
        batch, datamodule = None, batch
    if isinstance(batch, Dataset | Iterator):  # to look into an iterator would use up a batch
        raise ConfigurationError(f"The batch is a {type(batch).__name__}. Give one batch, or a DataLoader.")
    if datamodule is not None:
        enforce(check_type("datamodule", datamodule, DataModule))
    ranks = trainer.world_size if devices is None else devices
    require_int("devices", ranks, 1)
    if ranks > MOST_DEVICES:
        raise ConfigurationError(f"devices={ranks} is too many to plan for. Give at most {MOST_DEVICES}.")
    require_choice("accelerator", "auto" if accelerator is None else accelerator, ["auto", "cpu", "cuda", "gpu", "mps"])
    kind = device.type if accelerator is None or accelerator == "auto" else accelerator.replace("gpu", "cuda")
    limit = None if budget is None else read_size(budget)

    with rng.isolated(device), torch.inference_mode(False), torch.enable_grad():
        rehearsal = _rehearse(trainer, module, batch, datamodule, ranks, on_cpu=kind == "cpu")
        rows = {
            choice: choice.footprint(rehearsal.work, rehearsal.trace(choice.strategy))
            for choice in possible_choices(rehearsal, ranks)
        }
        advisor = None if limit is None else Advisor(rehearsal, rows, ranks, limit)
        advice = advisor.advice() if advisor else ""
    own = name_of(trainer.strategy)
    if not own:
        rehearsal.notes.append(f"What {type(trainer.strategy).__name__} holds is not known, so it has no row.")
    if kind != device.type:
        rehearsal.notes.append(f"The step was traced with the kernels of {device.type}. Those of {kind} may differ.")
    return Plan(
        parameters=sum(each.numel() for each in rehearsal.work.module.parameters()),
        trainable=sum(each.numel() for each in rehearsal.work.module.parameters() if each.requires_grad),
        devices=ranks,
        accelerator=kind,
        precision=trainer.precision,
        accumulate_grad_batches=trainer.accumulate_grad_batches,
        strategies={choice.name: footprint for choice, footprint in rows.items()},
        current=own,
        is_traced=rehearsal.is_traced,
        budget=limit,
        best=advisor.best.name if advisor and advisor.best else None,
        advice=advice,
        notes=list(dict.fromkeys(rehearsal.notes)),
    )


def _rehearse(
    trainer: Trainer, module: Module, batch: Any, datamodule: DataModule | None, ranks: int, on_cpu: bool
) -> StepTracer:
    """Told of several ranks, the user's hooks may turn to torch.distributed, as a DistributedSampler does."""
    try:
        return StepTracer(trainer, module, batch, datamodule, ranks, on_cpu)
    except (ValueError, RuntimeError) as error:
        if ranks == 1 or "process group" not in str(error):
            raise
    rehearsal = StepTracer(trainer, module, batch, datamodule, 1, on_cpu)
    rehearsal.notes.append("For several devices the set-up needs a process group, so it was run as for one.")
    return rehearsal
