"""`Trainer.plan`: one step of a copy without weights is traced, and simulated under every strategy."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import Dataset

from fulmen.checks.call import check_type
from fulmen.checks.findings import enforce
from fulmen.datamodule import DataModule
from fulmen.module import Module
from fulmen.planner.advice import MOST_DEVICES, Advisor
from fulmen.planner.candidates import Candidate, find_candidates, table_rows
from fulmen.planner.report import Plan, read_budget
from fulmen.planner.tensor_parallel import has_plan, is_tensor_parallel
from fulmen.planner.trace import StepTracer
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError, require_choice, require_int
from fulmen.strategies.common.torch_private import unwrap_compiled
from fulmen.strategies.common.user_code import names_in
from fulmen.trainer import Trainer


def make_plan(
    trainer: Trainer,
    model: Any,
    batch: Any,
    datamodule: Any,
    devices: int | None,
    budget: Any,
    accelerator: str | None,
    headroom: Any,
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
    if budget is None and headroom is not None:
        raise ConfigurationError(f"headroom={headroom!r} is a part of the budget. Give a budget too.")
    limit = None if budget is None else read_budget(budget, headroom)

    with planning(device):
        tracer = make_tracer(trainer, module, batch, datamodule, ranks, on_cpu=device_type == "cpu")
        candidates = find_candidates(tracer, ranks)
        advisor = Advisor(trainer, tracer, candidates, ranks, limit)
        shown = table_rows(candidates)
        rows = {
            label: advisor.footprint(row, accumulate=_accumulation(trainer, advisor, row))
            for label, row in shown.items()
        }
        best, options, advice = (None, [], "") if limit is None else advisor.advise()

    notes = list(dict.fromkeys(tracer.notes))
    notes += [
        f"{label} has tensor_parallel_size={candidate.tensor_ranks}: so many ranks work on each batch."
        for label, candidate in shown.items()
        if candidate.tensor_ranks > 1
    ]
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
        accumulate_grad_batches=_accumulation(trainer, advisor, Candidate(trainer.strategy, ranks)),
        strategies=rows,
        current=trainer.strategy.label,
        is_traced=tracer.is_traced,
        budget=None if limit is None else limit.total,
        best=None if best is None else best.strategy.label,
        advice=advice,
        notes=notes,
        headroom=0 if limit is None else limit.headroom,
        options=options,
    )


def _accumulation(trainer: Trainer, advisor: Advisor, candidate: Candidate) -> int:
    """What `fit` would have, with the Trainer's other arguments as they are."""
    if trainer.global_batch_size is None:
        return trainer.accumulate_grad_batches
    return math.ceil(trainer.global_batch_size / (advisor.update.batch_size * candidate.data_ranks))


@contextmanager
def planning(device: torch.device) -> Iterator[None]:
    with rng.isolated(device), torch.inference_mode(False), torch.enable_grad():
        yield


def _device_type(accelerator: str | None, device: torch.device) -> str:
    """The kind of device to plan for: by default that of the Trainer's `device`."""
    if accelerator is None or accelerator == "auto":
        return device.type
    require_choice("accelerator", accelerator, ["auto", "cpu", "cuda", "gpu", "mps"])
    return "cuda" if accelerator == "gpu" else accelerator


def _uses_mesh(module: Module) -> bool:
    return "device_mesh" in names_in(getattr(module.configure_model, "__code__", None))


def make_tracer(
    trainer: Trainer, module: Module, batch: Any, datamodule: DataModule | None, ranks: int, on_cpu: bool
) -> StepTracer:
    """Told of several ranks, the user's hooks may call torch.distributed, as a DistributedSampler does."""
    try:
        return StepTracer(trainer, module, batch, datamodule, ranks, on_cpu)
    except Exception as error:
        if is_tensor_parallel(trainer.strategy) and not has_plan(trainer.strategy, module) and _uses_mesh(module):
            raise ConfigurationError(
                "The planner starts no processes, so configure_model has no device_mesh to split layers over. To plan, "
                "build the layers whole, and give the ModelParallelStrategy a plan."
            ) from error
        if ranks == 1 or "process group" not in str(error):
            raise
    tracer = StepTracer(trainer, module, batch, datamodule, 1, on_cpu)
    tracer.notes.append("For several devices the set-up needs a process group, so it was run as for one.")
    return tracer
