"""How Fabric launches, the objects that `setup` returns, and what it refuses."""

import copy
import os
import pickle
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch

import fulmen as L
from fulmen.callbacks import EMA
from fulmen.strategies.errors import ConfigurationError
from support.matrix import Setup
from support.models.fabric import ALONE, Net, adam, loader, make, samples
from support.ranks import RankFailure, run_ranks


def in_forked_workers(_):
    class Lite(L.Fabric):
        def run(self, factor):
            return self.all_reduce((self.global_rank + 1) * factor, reduce_op="sum").item()

    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "FULMEN_STORE"):
        del os.environ[name]
    fabric = Lite(accelerator="cpu", devices=2, strategy="ddp_fork")
    with pytest.raises(ConfigurationError, match=r"launch\(function\)"):
        fabric.setup(Net())
    return fabric.run(10)


def test_a_subclass_runs_in_forked_workers():
    assert run_ranks(1, in_forked_workers, None) == [30]


def stuck_on_rank_one(setup):
    os.dup2(os.open(f"stderr-{os.environ['RANK']}", os.O_WRONLY | os.O_CREAT), 2)
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy=L.strategies.DDPStrategy(timeout=timedelta(seconds=1)))
    fabric.barrier()
    if fabric.global_rank == 1:
        time.sleep(60)
    fabric.barrier()


def test_the_strategys_timeout_ends_a_stuck_run():
    with pytest.raises(RankFailure, match="Exit codes"):
        Setup("ddp", 2).run(stuck_on_rank_one)
    assert "Rank 1 is stuck here" in Path("stderr-0").read_text()


def test_a_forgotten_optimizer_is_pointed_out():
    fabric = make(ALONE)
    with pytest.warns(UserWarning, match="No optimizer is set up"):
        fabric.backward(fabric.setup(Net())(torch.ones(5)).sum())


def test_what_setup_returns_behaves_as_the_original():
    calls = []

    class Hook:
        def on_after_setup(self, module):
            calls.append(module)

    fabric, original = make(ALONE, callbacks=Hook(), precision="bf16-mixed"), Net()
    model, optimizer = fabric.setup(original, adam(original))
    assert calls == [model]
    assert isinstance(model, Net) and isinstance(optimizer, torch.optim.AdamW)
    assert model.module is original and model.eval() is model and not original.training
    assert [name for name, _ in model.named_parameters()] == list(original.state_dict())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(twin) is Net and twin.head.weight is not original.head.weight
    x = samples(2)[0]
    with torch.autocast("cpu", torch.bfloat16):
        expected = original.encode(x)
    assert torch.equal(model.encode(x), expected) and not torch.equal(original.encode(x), expected)
    with fabric.autocast():
        assert (x @ x.T).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f, m, o: L.Fabric(device=2), "Did you mean 'devices'"),
        (lambda f, m, o: L.Fabric(callbacks=[EMA()]), r"ema=EMA\(\)"),
        (lambda f, m, o: L.Fabric(loggers="csv"), "not a logger"),
        (lambda f, m, o: L.Fabric().backward(torch.ones(())), "no model"),
        (lambda f, m, o: f.launch(lambda: None), "takes the Fabric first"),
        (lambda f, m, o: f.setup(m), "set up already"),
        (lambda f, m, o: torch.compile(m, backend="eager")(torch.ones(5)), "Compile the model first"),
        (lambda f, m, o: f.setup(o.optimizer), "Module first"),
        (lambda f, m, o: f.setup(Net(), torch.optim.lr_scheduler.StepLR(o, 1)), "scheduler="),
        (lambda f, m, o: f.setup(Net(), ema=[EMA(), EMA()]), "its own `name`"),
        (lambda f, m, o: f.setup(Net(), ema=EMA(modules=["haed"])), "Did you mean 'head'"),
        (lambda f, m, o: f.setup_dataloaders(f.setup_dataloaders(loader(2, 1))), "only once"),
        (lambda f, m, o: f.backward(torch.ones(()), num_items=-1), "num_items"),
        (lambda f, m, o: f.clip_gradients(m, o), "either"),
        (lambda f, m, o: f.clip_gradients(m, adam(m), max_norm=1), "AdamW is not set up"),
        (lambda f, m, o: f.clip_gradients(m, o, max_norm=1, norm_type=1), "2-norm"),
        (lambda f, m, o: (f.backward(m(torch.full((5,), torch.nan)).sum()), f.clip_gradients(m, o, None, 1)), "is nan"),
        (lambda f, m, o: f.all_reduce(1, reduce_op="summ"), "Did you mean 'sum'"),
        (lambda f, m, o: f.log("a", torch.ones(2)), "one number"),
        (lambda f, m, o: f.save("a.ckpt", {"fulmen": 1}), "Use another"),
        (lambda f, m, o: f.save("a.ckpt", {"model": m}, {"modle": bool}), "Did you mean 'model'"),
    ],
)
def test_bad_input(call, message):
    fabric, model = make(ALONE), Net()
    model, optimizer = fabric.setup(model, adam(model))
    with pytest.raises((ConfigurationError, RuntimeError), match=message):
        call(fabric, model, optimizer)


class SlowsDown(EMA):
    def on_after_optimizer_step(self, trainer, pl_module, optimizer):
        self.decay = 0.25
        super().on_after_optimizer_step(trainer, pl_module, optimizer)


def test_the_hooks_of_an_ema_subclass_are_called():
    fabric, layer, ema = make(ALONE), torch.nn.Linear(1, 1, bias=False), SlowsDown(0.9)
    torch.nn.init.zeros_(layer.weight)
    model, optimizer = fabric.setup(layer, torch.optim.SGD(layer.parameters(), lr=1), ema=ema)
    fabric.backward(-model(torch.ones(1)).sum())
    optimizer.step()
    with ema.averaged():
        assert layer.weight.item() == 0.75
