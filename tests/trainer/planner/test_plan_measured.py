"""The plan against the peak of live tensor memory in real runs, as torch's allocator reports it to the profiler,
and against the bytes that the processes write to their sockets."""

import gc
from functools import partial

import pytest
import torch
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import EMA
from fulmen.strategies import DDPStrategy, FSDPStrategy, OffloadStrategy, ShardedStrategy
from support.matrix import Setup
from support.models.planner import GPT, MLP_PLAN, Convolutions, Expanding, TakingTurns, TwoOptimizers, Wide
from support.proc import from_proc, needs_io_counts
from support.ranks import run_ranks


class HalfFrozen(GPT):
    def __init__(self):
        super().__init__()
        self.blocks[:2].requires_grad_(False)
        self.embed.requires_grad_(False)


class Factored(GPT):
    def configure_optimizers(self):
        return torch.optim.Adafactor(self.parameters())


class AllAtOnce(Wide):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), foreach=True)


class Mark(L.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        with record_function(f"after update {(batch_idx + 1) / trainer.accumulate_grad_batches:g}"):
            pass


def trainer_for(strategy, ranks, options):
    options = {**options, "callbacks": [Mark(), *([EMA()] if options.get("callbacks") else [])]}
    return Setup("", ranks).trainer(strategy=strategy if isinstance(strategy, str) else strategy(), **options)


def train(kind, strategy, ranks, options):
    model, count = kind(), 2 * ranks * options.get("accumulate_grad_batches", 1)
    trainer_for(strategy, ranks, options).fit(model, DataLoader(range(count), collate_fn=lambda _: model.batch()))


def measure(*case):
    """The most bytes that were allocated at once during the second update."""
    gc.freeze()  # or each collection would look at all of torch
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        train(*case)
        gc.collect()
    gc.unfreeze()
    events = profiler.profiler.kineto_results.experimental_event_tree()
    for event in events:
        events += event.children
    start, end = (next(event.start_time_ns for event in events if event.name == f"after update {n}") for n in (1, 2))
    changes = sorted(
        (event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size)
        for event in events
        if event.name == "[memory]"
    )
    # The profiler misses a free on one of gloo's threads, which may be the last to let go of a collective's buffer.
    open_at, spans = {}, []
    for time, address, size in changes:
        if size < 0 and address in open_at:
            spans.append((open_at.pop(address), time, -size))
        elif size > 0:
            open_at[address] = time
    level = peak = 0
    for time, change in sorted(step for born, freed, size in spans for step in ((born, size), (freed, -size))):
        level += change
        peak = max(peak, level) if start <= time <= end else peak
    return peak


def measure_all(cases):
    return [measure(kind, strategy, 2, options) for kind, strategy, options in cases]


def compare(cases):
    """For each case, its name, the planned peak and the measured one."""
    several = [case for case in cases if case[1] not in ONE_DEVICE]
    peaks = list(map(max, *run_ranks(2, measure_all, several)))
    rows, plans = [], {}
    for kind, strategy, options in cases:
        ranks = 1 if strategy in ONE_DEVICE else 2
        trainer, model = trainer_for(strategy, ranks, options), kind()
        key = repr((kind, options, None if isinstance(strategy, str) else strategy))
        plans[key] = plan = plans.get(key) or trainer.plan(model, model.batch(), devices=2, verbose=False)
        assert plan.is_traced
        name = strategy if isinstance(strategy, str) else plan.current
        measured = peaks.pop(0) if ranks == 2 else measure(kind, strategy, 1, options)
        rows.append(
            (f"{kind.__name__} {name} {getattr(strategy, 'keywords', '')} {options}", plan[name].peak, measured)
        )
    return rows


def assert_within_a_tenth(cases):
    rows = compare(cases)
    for name, planned, measured in rows:
        print(f"{planned / 2**20:7.2f} {measured / 2**20:7.2f} {planned / measured:5.2f} {name}")
    assert [row for row in rows if abs(row[1] / row[2] - 1) > 0.1] == []


DISK = partial(OffloadStrategy, ".")
IN_PIECES = partial(OffloadStrategy, ".", micro_batches=2, offload_activations=True)
ONE_DEVICE = ["single_device", "offload", DISK, IN_PIECES]
EVERY = [*ONE_DEVICE[:3], "ddp", "zero1", "zero2", "fsdp", "zero2_offload", "fsdp_offload"]


@pytest.mark.parametrize(
    "kind",
    [pytest.param(Wide, marks=pytest.mark.thorough), GPT, pytest.param(Convolutions, marks=pytest.mark.thorough)],
)
def test_the_peak_under_every_strategy(kind):
    assert_within_a_tenth([(kind, strategy, {}) for strategy in EVERY])


@pytest.mark.thorough
def test_the_peak_with_other_settings():
    accumulating, bf16 = {"accumulate_grad_batches": 2, "callbacks": "EMA"}, {"precision": "bf16-true"}
    assert_within_a_tenth(
        [
            *((Wide, strategy, accumulating) for strategy in ("ddp", "zero1", "fsdp")),
            (Wide, partial(ShardedStrategy, master_weights=True), bf16),
            (Wide, partial(DDPStrategy, gradient_as_bucket_view=False), {}),
            (Wide, partial(FSDPStrategy, sharding_strategy="SHARD_GRAD_OP"), {}),
            (GPT, partial(FSDPStrategy, activation_checkpointing_policy="auto"), {}),
            (Wide, "fsdp", {"precision": "bf16-mixed"}),
            (GPT, IN_PIECES, {}),
            (HalfFrozen, "zero2", {}),
            (Factored, "fsdp", {}),
            (AllAtOnce, "zero1", {}),
            (TakingTurns, "single_device", {}),
            *((TwoOptimizers, strategy, {}) for strategy in ("ddp", "zero2")),
        ]
    )


def test_full_sharding_keeps_no_16_bit_copy_of_the_model():
    cases = [(Wide, "fsdp", {"precision": "bf16-mixed"}), (Wide, "fsdp", {})]
    mixed, plain = map(max, *run_ranks(2, measure_all, cases))
    assert mixed < 1.03 * plain


class Written(GPT):
    """It notes the bytes that this process has written anywhere. A hook would make zero1 send more."""

    def training_step(self, batch, batch_idx):
        self.totals.append(from_proc("io", "wchar"))
        return super().training_step(batch, batch_idx)


def sent_in_an_update(strategies, batches):
    sent = {}
    for strategy in strategies:
        model = Written()
        model.totals = []
        Setup(strategy, 2).trainer(accumulate_grad_batches=batches).fit(model, [model.batch()] * (2 * batches + 2))
        sent[strategy] = model.totals[2 * batches + 1] - model.totals[batches + 1]
    return sent


@needs_io_counts
def test_the_traffic_of_an_update_of_three_batches():
    strategies, model = ["ddp", "zero1", "zero2", "fsdp"], GPT()
    first, second = run_ranks(2, sent_in_an_update, strategies, 3)
    plan = Setup("auto", 1).trainer(accumulate_grad_batches=3).plan(model, model.batch(), devices=2, verbose=False)
    sent = {name: (first[name] + second[name]) / 2 for name in strategies}
    assert {name: plan[name].traffic for name in strategies} == pytest.approx(sent, rel=0.02)


def measure_warm(*case):
    """DTensor's first use of an operation leaves tensors to the garbage collector."""
    train(*case)
    gc.collect()
    return measure(*case)


GPT_PLAN = {"embed": "embedding_rowwise", "head": "vocabulary_colwise"}
GPT_PLAN |= {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}


class FewRows(Expanding):
    """Most of its memory is model state, so weights that stay gathered for the backward pass would show."""

    def batch(self):
        return [torch.randn(10, 64), torch.randint(64, (10,))]


@pytest.mark.thorough
@pytest.mark.parametrize(("kind", "ranks", "sharded"), [(GPT, 2, False), (Expanding, 4, False), (FewRows, 4, True)])
def test_tensor_parallel(kind, ranks, sharded):
    styles = GPT_PLAN if kind is GPT else MLP_PLAN
    options = {"tensor_parallel_size": 2, "plan": styles, "sharded": sharded}
    strategy, model = partial(L.strategies.ModelParallelStrategy, **options), kind()
    plan = trainer_for(strategy, ranks, {}).plan(model, model.batch(), verbose=False)
    measured = max(run_ranks(ranks, measure_warm, kind, strategy, ranks, {}))
    print(f"{plan[plan.current].peak / 2**20:7.2f} {measured / 2**20:7.2f} {kind.__name__} {plan.current} on {ranks}")
    assert plan[plan.current].peak == pytest.approx(measured, rel=0.1)
