"""`Trainer.plan`: one step of a copy without weights is traced, and replayed under every strategy."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from fulmen import randomness
from fulmen.datamodule import DataModule
from fulmen.module import Module
from fulmen.plan_rehearsal import Rehearsal
from fulmen.plan_report import Plan, read_size
from fulmen.request import require_type
from fulmen.strategies.blocks import find_blocks
from fulmen.strategies.capacity import size_text
from fulmen.strategies.errors import ConfigurationError, require_choice, require_int
from fulmen.strategies.footprint import Footprint
from fulmen.strategies.footprint_choices import Choice, choices, name_of
from fulmen.strategies.optimizer_checks import refuse_sparse_optimizers, refuse_whole_model_optimizers
from fulmen.strategies.torch_private import unwrap_compiled

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

MOST_DEVICES = 1024


def make_plan(
    trainer: Trainer, model: Any, batch: Any, datamodule: Any, devices: int | None, budget: Any, accelerator: str | None
) -> Plan:
    module, device = unwrap_compiled(model)[0], trainer.strategy.device
    require_type("model", module, Module)
    if isinstance(batch, DataModule):
        batch, datamodule = None, batch
    if datamodule is not None:
        require_type("datamodule", datamodule, DataModule)
    ranks = trainer.world_size if devices is None else devices
    require_int("devices", ranks, 1)
    if ranks > MOST_DEVICES:
        raise ConfigurationError(f"devices={ranks} is too many to plan for. Give at most {MOST_DEVICES}.")
    if accelerator is not None:
        require_choice("accelerator", accelerator, ["cpu", "cuda", "gpu", "mps"])
    kind = device.type if accelerator is None else accelerator.replace("gpu", "cuda")
    limit = None if budget is None else read_size(budget)

    with randomness.isolated(device), torch.inference_mode(False), torch.enable_grad(), ExitStack() as undo:
        rehearsal = Rehearsal(trainer, module, batch, datamodule, kind == "cpu", undo)
        rows = _footprints(rehearsal, ranks)
        advice = "" if limit is None else _advice(rehearsal, rows, ranks, limit)
    own = name_of(trainer.strategy)
    if not own:
        rehearsal.notes.append(f"What {type(trainer.strategy).__name__} holds is not known, so it has no row.")
    if kind != device.type:
        rehearsal.notes.append(f"The step was traced with the kernels of {device.type}. Those of {kind} may differ.")
    best = None if limit is None else _cheapest(rows, ranks, limit, own)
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
        best=best and best.name,
        advice=advice,
        notes=list(dict.fromkeys(rehearsal.notes)),
    )


def _footprints(
    rehearsal: Rehearsal, ranks: int, recomputes: bool = False, is_wanted: Callable[[Choice], bool] = bool
) -> dict[Choice, Footprint]:
    rows, work = list(filter(is_wanted, choices(rehearsal.strategy, ranks))), rehearsal.work
    try:
        if ranks > 1:
            refuse_sparse_optimizers(work.optimizers)
            refuse_whole_model_optimizers(work.optimizers)
    except ConfigurationError as error:
        rehearsal.notes.append(f"The sharded strategies are left out. {error}")
        rows = [choice for choice in rows if choice.ranks == 1 or choice.name == "ddp"]
    return {choice: choice.footprint(work, rehearsal.trace(choice, recomputes)) for choice in rows}


def _cheapest(rows: dict[Choice, Footprint], ranks: int, budget: int, own: str) -> Choice | None:
    """Of those that fit: on all the devices, with the Trainer's number format, without offload, and sending least."""

    def cost(choice: Choice) -> tuple[Any, ...]:
        row = rows[choice]
        # Equal traffic, but for padding, leaves the choice to the order of the table.
        traffic = round(10 * (row.traffic + row.offload_traffic) / unit)
        return choice.ranks != ranks, choice.has_masters != ("masters" in own), choice.offloads, bool(row.disk), traffic

    unit = max([1, *(row.gradients for row in rows.values())])
    return min((choice for choice, row in rows.items() if row.peak <= budget), key=cost, default=None)


def _advice(rehearsal: Rehearsal, rows: dict[Choice, Footprint], ranks: int, budget: int) -> str:
    best, size = _cheapest(rows, ranks, budget, name_of(rehearsal.strategy)), size_text(budget)
    if best is None:
        smallest = min(rows, key=lambda choice: rows[choice].peak)
        lines = [f"Nothing fits in {size}. The smallest is {smallest.name}, with {size_text(rows[smallest].peak)}."]
    else:
        lines = [f"The cheapest that fits in {size} is {_described(best, rows[best], ranks)}."]
    if best is None or best.offloads or best.ranks != ranks:
        lines += _remedies(rehearsal, ranks, budget, may_offload=best is None)
    if best is None:
        lines += _smaller_batch(rehearsal, rows, ranks, budget)
    if best is None and len(lines) == 1:
        lines.append("Use smaller blocks, tensors and samples, 16-bit weights, or devices with more memory.")
    return "\n".join(lines) + " Activations come on top." * (not rehearsal.is_traced)


def _remedies(rehearsal: Rehearsal, ranks: int, budget: int, may_offload: bool) -> list[str]:
    """The fewest devices on which something fits, without activation checkpointing and with it."""
    own = name_of(rehearsal.strategy)
    lines: list[str] = []

    @cache
    def remedy(count: int, recomputes: bool, offloads: bool = False) -> str:
        rows = _footprints(rehearsal, count, recomputes, lambda each: (each.ranks, each.offloads) == (count, offloads))
        best = _cheapest(rows, count, budget, own)
        changes = [f"{count} devices"] * (count != ranks) + ["activation_checkpointing_policy='auto'"] * recomputes
        return "" if best is None else f"With {' and '.join(changes)}, {_described(best, rows[best], count)}."

    can_recompute = rehearsal.is_traced and not rehearsal.strategy.activation_checkpointing_policy
    can_recompute = can_recompute and bool(find_blocks(rehearsal.work.module, "auto", "blocks"))
    more = [2**power for power in range(MOST_DEVICES.bit_length()) if 2**power > ranks]
    for recomputes in (False, True)[: 1 + can_recompute]:
        if recomputes and remedy(ranks, True):
            return [*lines, remedy(ranks, True)]
        if more and remedy(more[-1], recomputes):
            fewest = bisect.bisect(more, False, key=lambda count: bool(remedy(count, recomputes)))
            lines.append(remedy(more[fewest], recomputes))
    if may_offload and can_recompute and remedy(ranks, True, offloads=True):
        lines.append(remedy(ranks, True, offloads=True))
    return lines


def _smaller_batch(rehearsal: Rehearsal, rows: dict[Choice, Footprint], ranks: int, budget: int) -> list[str]:
    """Between a tiny batch and this one, the peak lies on or under the straight line."""
    if (found := rehearsal.trace_tiny_batch()) is None:
        return []
    tiny, size, trace = found
    work = replace(rehearsal.work, accumulate=max(2, rehearsal.work.accumulate))
    small = {choice: choice.footprint(work, trace) for choice in rows}
    best = _cheapest(small, ranks, budget, name_of(rehearsal.strategy))
    if best is None:
        return []
    low, high = small[best].peak, best.footprint(work, rehearsal.trace(best)).peak
    fitting = tiny + (size - tiny) * (budget - low) // max(1, high - low)
    return [f"With batches of {fitting}, not {size}, and more accumulate_grad_batches, strategy={best.spelling} fits."]


def _described(choice: Choice, row: Footprint, ranks: int) -> str:
    extras = {"of host memory": row.host, "of disk": row.disk}
    beside = "".join(f", and {size_text(nbytes)} {what}" for what, nbytes in extras.items() if nbytes)
    return f"strategy={choice.spelling}{' on one device' * (choice.ranks != ranks)}: {size_text(row.peak)}{beside}"
