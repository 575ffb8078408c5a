"""EMA under every strategy, against one plain loop. Starting ranks is the cost, so each call checks a lot."""

import copy
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import EMA, EMAWeightAveraging, ModelCheckpoint, averaged_state_dict
from fulmen.strategies.engine.shards import Shard
from support.matrix import DISTRIBUTED, Setup, assert_close, setups, weights

X = torch.randn(48, 3, generator=torch.Generator().manual_seed(0))
NETWORKS = ["a", "b"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.single = nn.Linear(3, 5), nn.Linear(5, 3), nn.Linear(3, 1)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x + self.gain * self.down(self.up(x).tanh()) * self.single(x)


class Cascade(L.Module):
    """Updates 0, 3, 6 train `b`, update 2 is skipped, and the others train `a`. They share a weight."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b = (nn.Sequential(Block(), Block()) for _ in NETWORKS)
        self.b[1].down.weight = self.a[0].down.weight
        self.a[1].up.bias.requires_grad_(False)
        self.seen = []

    def forward(self, x):
        return self.b(self.a(x))

    def loss(self, step, x):
        return None if step == 2 else (self.a if step % 3 else self.b)(x).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(self.global_step, batch)

    def validation_step(self, batch, batch_idx):
        self.seen.append(self(X[:2].to(batch)))

    def predict_step(self, batch, batch_idx):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)


class Duel(Cascade):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for step, optimizer in zip((1, 0), self.optimizers(), strict=True):
            if step or batch_idx % 2:
                self.zero_grad()
                self.manual_backward(self.loss(step, batch))
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(network.parameters(), lr=0.1) for network in (self.a, self.b)]


def by_hand(model, turns):
    """After each of the `turns`, which say what they trained: the live weights and the model with the averages."""
    average, counts, history = copy.deepcopy(model), {"a": 0, "b": 0, "a+b": 0}, []
    for trained in turns:
        for network in (trained, "a+b") if trained else ():
            decay = min(0.3, (1 + counts[network]) / (10 + counts[network]))
            counts[network] += 1
            for name, parameter in average.named_parameters():
                if network == ("a+b" if name == "a.0.down.weight" else name[0]):
                    parameter.data = decay * parameter.data + (1 - decay) * model.get_parameter(name).data
        history.append((copy.deepcopy(model.state_dict()), copy.deepcopy(average)))
    return history, counts


def cascade_by_hand():
    model = Cascade()
    optimizer = model.configure_optimizers()

    def turn(step, x):
        if step != 2:
            optimizer.zero_grad()
            model.loss(step, x).backward()
            optimizer.step()
            return "a" if step % 3 else "b"

    return by_hand(model, (turn(step, x) for step, x in enumerate(X.split(12) * 2)))


def duel_by_hand():
    model = Duel()

    def turn(step, x):
        model.zero_grad()
        model.loss(step, x).backward()
        model.configure_optimizers()[1 - step].step()
        return "ba"[step]

    return by_hand(model, (turn(step, x) for n, x in enumerate(X.split(12)) for step in (1, 0) if step or n % 2))


class Watched(EMA):
    def __init__(self):
        super().__init__(0.3, NETWORKS, warmup=True)
        self.collectives = 0

    def on_after_optimizer_step(self, trainer, pl_module, optimizer):
        self.collectives -= trainer.strategy.group.collectives_issued
        super().on_after_optimizer_step(trainer, pl_module, optimizer)
        self.collectives += trainer.strategy.group.collectives_issued


def fit_cascade(setup, ckpt_path=None, **options):
    """Updates of 12 samples, in two batches on each rank. Saves in the middle of a validation pass."""
    model, ema = Cascade(), Watched()
    saver = ModelCheckpoint(".", "{step}", save_top_k=-1)
    model.on_validation_epoch_end = lambda: ckpt_path or run.save_checkpoint(f"swapped-{model.global_step}.ckpt")
    run = setup.trainer(
        callbacks=[ema] if ckpt_path else [ema, saver], max_epochs=2, accumulate_grad_batches=2, **options
    )
    run.fit(model, DataLoader(X, 6 // setup.world), DataLoader(X[: setup.world]), ckpt_path=ckpt_path)
    return model, ema, run


def saved_average(run):
    run.save_checkpoint("now.ckpt")
    averages = copy.deepcopy(dict(averaged_state_dict(L.load_checkpoint("now.ckpt"))))
    run.strategy.barrier()
    return averages


def assert_equal(actual, expected):
    assert_close(actual, expected, tolerance=0)


def check_everything(setup):
    history, counts = cascade_by_hand()
    live, average = history[-1]
    model, ema, run = fit_cascade(setup)
    assert ema.counts == counts == {"a": 4, "b": 3, "a+b": 7}
    assert ema.collectives == 0
    assert_close(model.seen, [history[step][1](X[:2]) for step in (3, 7)])
    assert_close(weights(run), dict(live))
    final = saved_average(run)
    assert_close(final, dict(average.state_dict()))
    held = [part.rows if isinstance(part, Shard) else part for part in ema.state_dict()["parameters"].values()]
    held = sum(part.untyped_storage().nbytes() // 4 for part in held if part.dim())

    # After the fit. Rank 0 alone fails, and no rank needs the others to get its weights back.
    before = copy.deepcopy(model.state_dict())
    with suppress(ZeroDivisionError), ema.averaged():
        assert_equal(dict(model.state_dict()), final)
        issued = run.strategy.group.collectives_issued
        _ = 1 / run.global_rank
    assert run.strategy.group.collectives_issued == issued
    assert_equal(model.state_dict(), before)

    # The same callback under the next strategy, and a new one that reads the checkpoint.
    other = Setup(DISTRIBUTED[DISTRIBUTED.index(setup.strategy) - 1], setup.world) if setup.world > 1 else setup
    for module, callback, path in ((model, ema, None), (Cascade(), Watched(), "now.ckpt")):
        predictions = other.trainer(callbacks=[callback]).predict(module, DataLoader(X[:7], 2), ckpt_path=path)
        assert_close(torch.cat(predictions), average(X[:7]))
        assert_equal(module.state_dict(), before)

    model, ema, run = fit_cascade(setup, "swapped-4.ckpt", num_sanity_val_steps=1)
    assert ema.counts == counts
    assert_equal((model.state_dict(), saved_average(run)), (before, final))

    history, counts = duel_by_hand()
    ema = Watched()
    run = setup.trainer(callbacks=[ema])
    run.fit(Duel(), DataLoader(X, 12 // setup.world))
    assert ema.counts == counts == {"a": 4, "b": 2, "a+b": 6}
    assert_close(saved_average(run), dict(history[-1][1].state_dict()))
    return held


@setups(1, 2, thorough=["zero1-2", "fsdp-2"])
def test_a_cascade_and_a_duel(setup):
    check_and_resume_on_one(setup)


@setups(3, strategies=["zero2", "fsdp"], thorough=["zero2-3"])
def test_uneven_and_empty_shares(setup):
    check_and_resume_on_one(setup)


def check_and_resume_on_one(setup):
    held = setup.run(check_everything)
    shapes = [parameter.shape for parameter in Cascade().parameters() if parameter.requires_grad and parameter.dim()]
    if setup.strategy in ("auto", "ddp"):
        assert held == [sum(shape.numel() for shape in shapes)] * setup.world
    else:
        assert sum(held) == sum(shape.numel() for shape in shapes)
        assert max(held) == sum(-(-shape[0] // setup.world) * shape[1:].numel() for shape in shapes)
    _, ema, run = fit_cascade(Setup("auto", 1), "step=4.ckpt")
    assert_close(saved_average(run), dict(cascade_by_hand()[0][-1][1].state_dict()))
    assert ema.steps == {"a": 4, "b": 3, "a+b": 7}


class Normed(Cascade):
    def __init__(self, teacher=None):
        super().__init__()
        self.norm, self.teacher = nn.BatchNorm1d(3), teacher

    def forward(self, x):
        return super().forward(self.norm(x))

    def training_step(self, batch, batch_idx):
        overflows = batch_idx == 1 and self.global_rank == 1 and self.trainer.precision == "16-mixed"
        loss = self(batch).square().mean() * (float("inf") if overflows else 0.01)
        if self.teacher is not None:  # between the forward and the backward pass
            with self.teacher.averaged(), torch.no_grad():
                self(batch)
        return loss


def check_formats_and_faults(setup):
    _, _, run = fit_cascade(setup, "step=4.ckpt")  # which one process has saved
    assert_close(saved_average(run), dict(cascade_by_hand()[0][-1][1].state_dict()))

    # Swaps leave no trace in bfloat16 weights or in their float32 average, and all ranks evaluate one model.
    results, data = [], DataLoader(X[:32], 4)
    for validation in (None, DataLoader(X[:2])):
        ema = EMA(0.9, average_buffers=True)
        model = Normed(teacher=ema if validation else None)
        run = setup.trainer(callbacks=[ema], precision="bf16-true", val_check_interval=2)
        run.fit(model, data, validation)
        results.append((weights(run), saved_average(run)))
    assert_equal(*results)
    assert results[1][1]["a.0.up.weight"].dtype == torch.float32
    plain = Normed.load_from_checkpoint("now.ckpt", ema=True).bfloat16().eval()
    assert_equal(model.seen[-1], plain(X[:2].bfloat16()))

    ema, lightnings = EMA(evaluate=False), EMAWeightAveraging(decay=0.5)
    model, run = Normed(), setup.trainer(callbacks=[ema, lightnings], precision="16-mixed", max_steps=3)
    run.fit(model, data)
    assert ema.counts == lightnings.counts == {"": 2}
    run.save_checkpoint("now.ckpt")
    assert_equal(model.state_dict(), averaged_state_dict(L.load_checkpoint("now.ckpt"), "EMAWeightAveraging"))

    class Failing(Cascade):
        def own_rows(self):
            return [getattr(parameter, "to_local", parameter.detach)().clone() for parameter in self.parameters()]

        def on_train_batch_end(self, *_):
            self.live = self.own_rows()

        def on_validation_epoch_end(self):
            self.issued = self.trainer.strategy.group.collectives_issued
            raise ZeroDivisionError

    model, run = Failing(), setup.trainer(callbacks=[EMA()])
    with pytest.raises(ZeroDivisionError):
        run.fit(model, data, data)
    assert run.strategy.group.collectives_issued == model.issued
    assert_equal(model.own_rows(), model.live)


@setups(2, strategies=["ddp", "zero2", "fsdp"], thorough=["ddp-2", "zero2-2"])
def test_other_formats_a_foreign_checkpoint_and_a_fault(setup):
    fit_cascade(Setup("auto", 1))
    setup.run(check_formats_and_faults)


def test_the_average_comes_back_from_forked_workers():
    model, ema = Cascade(), Watched()
    run = Setup("ddp_fork", 2).trainer(callbacks=[ema], max_epochs=2)
    run.fit(model, DataLoader(X, 6))
    average = cascade_by_hand()[0][-1][1]
    assert_close(saved_average(run), dict(average.state_dict()))
    assert_close(torch.cat(run.predict(model, DataLoader(X[:4]))), average(X[:4]))
    with ema.averaged():
        assert_close(model.state_dict(), average.state_dict())
    run.save_checkpoint("whole.ckpt")
    L.export_checkpoint("whole.ckpt", "average.safetensors", ema=True)
    assert_close(load_file("average.safetensors"), dict(average.state_dict()))
