"""`Trainer.plan`: one step of a copy without weights is traced, and simulated under every strategy."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import Dataset

from fulmen.checks.call import check_type
from fulmen.checks.findings import enforce
from fulmen.datamodule import DataModule
from fulmen.module import Module
from fulmen.planner.advice import MOST_DEVICES, Advisor, estimate, find_candidates
from fulmen.planner.report import Plan, read_size
from fulmen.planner.trace import StepTracer
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError, require_choice, require_int
from fulmen.strategies.common.torch_private import unwrap_compiled
from fulmen.trainer import Trainer


def make_plan(
    trainer: Trainer, model: Any, batch: Any, datamodule: Any, devices: int | None, budget: Any, accelerator: str | None
) -> Plan:
    """The arguments are those of `Trainer.plan`."""
    module, _ = unwrap_compiled(model)
    enforce(check_type("model", module, Module))
    if isinstance(batch, DataModule):
        datamodule = batch
        batch = None
    if isinstance(batch, Dataset | Iterator):  # to look into an iterator would use up a batch
        raise ConfigurationError(f"The batch is a {type(batch).__name__}. Give one batch, or a DataLoader.")
    if datamodule is not None:
        enforce(check_type("datamodule", datamodule, DataModule))
    ranks = trainer.world_size if devices is None else devices
    require_int("devices", ranks, 1)
    if ranks > MOST_DEVICES:
        raise ConfigurationError(f"devices={ranks} is too many to plan for. Give at most {MOST_DEVICES}.")
    device = trainer.strategy.device
    device_type = _device_type(accelerator, device)
    budget_bytes = None if budget is None else read_size(budget)

    best = None
    advice = ""
    with rng.isolated(device), torch.inference_mode(False), torch.enable_grad():
        tracer = _make_tracer(trainer, module, batch, datamodule, ranks, on_cpu=device_type == "cpu")
        rows = estimate(tracer, find_candidates(tracer, ranks))
        if budget_bytes is not None:
            advisor = Advisor(tracer, rows, ranks, budget_bytes)
            best = advisor.best
            advice = advisor.advice()

    notes = list(dict.fromkeys(tracer.notes))
    if not trainer.strategy.label:
        notes.append(f"What {type(trainer.strategy).__name__} holds is not known, so it has no row.")
    if device_type != device.type:
        notes.append(f"The step was traced with the kernels of {device.type}. Those of {device_type} may differ.")
    parameters = list(tracer.workload.module.parameters())
    return Plan(
        parameters=sum(parameter.numel() for parameter in parameters),
        trainable=sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
        devices=ranks,
        accelerator=device_type,
        precision=trainer.precision,
        accumulate_grad_batches=trainer.accumulate_grad_batches,
        strategies={candidate.strategy.label: footprint for candidate, footprint in rows.items()},
        current=trainer.strategy.label,
        is_traced=tracer.is_traced,
        budget=budget_bytes,
        best=None if best is None else best.strategy.label,
        advice=advice,
        notes=notes,
    )


def _device_type(accelerator: str | None, device: torch.device) -> str:
    """The kind of device to plan for: by default that of the Trainer's `device`."""
    if accelerator is None or accelerator == "auto":
        return device.type
    require_choice("accelerator", accelerator, ["auto", "cpu", "cuda", "gpu", "mps"])
    return "cuda" if accelerator == "gpu" else accelerator


def _make_tracer(
    trainer: Trainer, module: Module, batch: Any, datamodule: DataModule | None, ranks: int, on_cpu: bool
) -> StepTracer:
    """Told of several ranks, the user's hooks may call torch.distributed, as a DistributedSampler does."""
    try:
        return StepTracer(trainer, module, batch, datamodule, ranks, on_cpu)
    except (ValueError, RuntimeError) as error:
        if ranks == 1 or "process group" not in str(error):
            raise
    tracer = StepTracer(trainer, module, batch, datamodule, 1, on_cpu)
    tracer.notes.append("For several devices the set-up needs a process group, so it was run as for one.")
    return tracer
