"""`Trainer(memory_budget=...)`: a fit takes the fastest strategy that fits, among those that leave its result alone."""

import copy
import random
import sys

import torch

from fulmen.loops.call import CallArguments
from fulmen.planner.advice import Advisor
from fulmen.planner.arguments import strategy_text
from fulmen.planner.candidates import Candidate, find_candidates
from fulmen.planner.dry_run import FitData
from fulmen.planner.plan import make_tracer, planning
from fulmen.planner.report import read_budget
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.memory import size_text
from fulmen.strategies.registry import in_place_of
from fulmen.trainer import Trainer
from fulmen.utilities import rank_zero_info, rank_zero_only

_TAG = "the plan for memory_budget"


def apply_budget(trainer: Trainer, call: CallArguments) -> None:
    """Give the Trainer its strategy. Each rank plans with its own batch, and all take one that fits everywhere."""
    earlier = vars(trainer).get("_planned_for")
    if earlier is call.module:  # It may be sharded still.
        return
    if earlier is not None:
        trainer.strategy = in_place_of(trainer.strategy, "auto")
    strategy, planning_trainer = trainer.strategy, copy.copy(trainer)
    if strategy.worker_start_method:  # This process plans alone. It could not fork after it has used CUDA.
        group = Group()
        planning_trainer.strategy = copy.copy(strategy)
        planning_trainer.strategy.device = torch.device("cpu")
    else:
        strategy.connect()
        group = strategy.mesh.world
        if group.size > 1:
            rank_zero_only.rank = trainer.global_rank  # type: ignore[attr-defined]
    try:
        with planning(planning_trainer.strategy.device):
            _seed()
            chosen, text = _choose(planning_trainer, call, group, on_cpu=strategy.device.type == "cpu")
    except BaseException as error:
        if not isinstance(error, ConfigurationError):  # The other ranks may be anywhere.
            strategy.teardown(failed=True)
        raise
    rank_zero_info(text)
    trainer.strategy = in_place_of(strategy, chosen.with_its_policy(strategy))
    trainer.strategy.module = vars(trainer)["_planned_for"] = call.module


def _seed() -> None:
    """A resume must trace the same batch, to come to the same plan."""
    random.seed(0)
    torch.default_generator.manual_seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)


def _choose(trainer: Trainer, call: CallArguments, group: Group, on_cpu: bool) -> tuple[Candidate, str]:
    ranks, budget = trainer.world_size, read_budget(trainer.memory_budget)
    setting = f"memory_budget={trainer.memory_budget!r}"
    has_loaders = any(loaders is not None for loaders in call.loaders.values())
    data = FitData(call.loaders["train"], group)
    datamodule = None if has_loaders else trainer.datamodule
    tracer = make_tracer(trainer, call.module, data, datamodule, ranks, on_cpu)
    candidates = find_candidates(tracer, ranks, trainer.default_root_dir)
    advisor = Advisor(trainer, tracer, candidates, ranks, budget)
    tracer.trace(trainer.strategy)
    if causes := [notes for notes in group.gather([] if tracer.is_traced else tracer.notes, _TAG) if notes]:
        raise ConfigurationError(f"{setting} cannot be kept. {causes[0][-1]} Leave it out, and give a strategy.")

    allowed = [candidate for candidate in candidates if candidate.ranks == ranks and not candidate.has_masters]
    if trainer.global_batch_size is None:  # Tensor peers share a batch, so the updates would be other ones.
        allowed = [candidate for candidate in allowed if candidate.tensor_ranks == 1]
    for slowness in sorted(set(map(_slowness, allowed))):
        tier = [candidate for candidate in allowed if _slowness(candidate) == slowness]
        for options in (tier, advisor.recomputing(tier)):
            if chosen := _agree(advisor, options, group):
                peak = max(group.gather(advisor.row(chosen).peak, _TAG))
                strategy = strategy_text(chosen.with_its_policy(trainer.strategy))
                return chosen, f"{setting} gives strategy={strategy}, planned at {size_text(peak)}. {budget}"
    # The rank whose batch takes most speaks for all.
    _, advice = max(group.gather((advisor.row(allowed[0]).peak, advisor.advise()[2]), _TAG))
    raise ConfigurationError(
        f"No strategy keeps {setting} with these devices and this batch size, which fit does not change. "
        f"Arguments that are given below take its place.\n{advice}"
    )


def _slowness(candidate: Candidate) -> tuple[bool, bool, bool]:
    """Whether it uses the disk, host memory, and tensor parallel."""
    offloading = candidate.strategy.offloading
    return offloading is not None and offloading.folder is not None, candidate.offloads, candidate.tensor_ranks > 1


def _agree(advisor: Advisor, options: list[Candidate], group: Group) -> Candidate | None:
    """The first rank's choice among those that fit on every rank."""
    votes = group.gather(list(map(advisor.fits, options)), _TAG)
    best = advisor.cheapest(option for option, *fits in zip(options, *votes, strict=True) if all(fits))
    index = group.broadcast(None if best is None else options.index(best), 0, _TAG)
    return None if index is None else options[index]
