"""Fabric's loops against plain ones under every strategy, and against Lightning's Fabric."""

import copy
import inspect
import os
import pickle
import time
from collections import deque
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fulmen as L
from fulmen.callbacks import EMA, averaged_state_dict
from fulmen.checkpoints.io import open_checkpoint, open_saved_dict
from fulmen.checkpoints.lazy import StoredTensor
from fulmen.strategies.errors import ConfigurationError
from support.matrix import EVERY, Rows, Setup, assert_close, setups
from support.ranks import RankFailure, run_ranks


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(5, 5)

    def forward(self, x):
        return x + self.linear(x).tanh()


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(5, 5)

    def encode(self, x):
        return self.blocks(x)

    def forward(self, x):
        return self.head(self.encode(x))


def samples(count):
    return torch.randn(2, count, 5, generator=torch.Generator().manual_seed(1)).unbind()


def loader(count, size, **options):
    return DataLoader(TensorDataset(*samples(count)), size, **options)


def adam(*models):
    return torch.optim.AdamW([parameter for model in models for parameter in model.parameters()], lr=0.03, eps=1e-3)


def make(setup, **options):
    strategy = L.strategies.OffloadStrategy(".", resident_blocks=0) if setup.strategy == "disk" else setup.strategy
    return L.Fabric(accelerator="cpu", strategy=strategy, devices=setup.world, **options)


ALONE = Setup("auto", 1)


def saved(fabric, **state):
    fabric.save("state.ckpt", state)
    content = fabric.load("state.ckpt")
    fabric.barrier()
    return content


def close_on_all(results, expected):
    for result in results:
        assert_close(result, expected)


# One model. 13 samples in batches of 2 leave a short batch, ranks without one, and an unfinished accumulation.


def uneven_loop(setup):
    fabric, model, ema = make(setup), Net(), EMA(0.5)
    model, optimizer = fabric.setup(model, adam(model), ema=ema)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    data, norms = fabric.setup_dataloaders(loader(13, 2, shuffle=True)), []
    for _ in range(2):
        for index, (x, y) in enumerate(data, 1):
            with fabric.no_backward_sync(model, enabled=index % 2 == 1):
                fabric.backward(F.mse_loss(model(x), y))
            if index % 2 == 0 or index == len(data):
                norms.append(fabric.clip_gradients(model, optimizer, max_norm=2.0))
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
    with ema.averaged(), torch.no_grad():
        averaged_outputs = model(samples(3)[0])
        content = saved(fabric, model=model, optimizer=optimizer)
    average = averaged_state_dict(L.load_checkpoint("state.ckpt"))
    moments = {name: state["exp_avg"] for name, state in content["optimizer"]["state"].items()}
    fabric.teardown()
    assert_close(model.state_dict(), content["model"], 0)
    return content["model"], average, averaged_outputs, moments, norms


@setups(1, 3, strategies=EVERY)
def test_uneven_batches_accumulation_clipping_and_ema_match_a_plain_loop(setup):
    model, norms = Net(), []
    average, optimizer, data = copy.deepcopy(model), adam(model), loader(13, 2 * setup.world, shuffle=True)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    for _ in range(2):
        for index, (x, y) in enumerate(data, 1):
            F.mse_loss(model(x), y).backward()
            if index % 2 == 0 or index == len(data):
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), 2.0))
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                for averaged, live in zip(average.parameters(), model.parameters(), strict=True):
                    averaged.data.lerp_(live.data, 0.5)
    moments = {name: optimizer.state[parameter]["exp_avg"] for name, parameter in model.named_parameters()}
    assert min(norms) < 2 < max(norms)
    expected = model.state_dict(), average.state_dict(), average(samples(3)[0]), moments, norms
    close_on_all(setup.run(uneven_loop), expected)


# Several models. The same functions run with a Fabric and with plain PyTorch.


def play(backward, generator, critic, optimizers, data):
    for x, y in data:
        fake = generator(x)
        optimizers[1].zero_grad()
        backward(F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(y)).mean())
        optimizers[1].step()
        optimizers[0].zero_grad()
        backward(F.softplus(-critic(fake)).mean())
        optimizers[0].step()


def gan(setup):
    fabric, generator, critic, ema = make(setup), Net(0), Net(1), EMA(0.0)
    data = fabric.setup_dataloaders(loader(9, 2))
    generator = fabric.setup_module(generator, ema=ema)
    first = adam(generator)  # on parameters that the next setup replaces
    critic, second = fabric.setup(critic, adam(critic))
    optimizers = [fabric.setup_optimizers(first), second]
    play(fabric.backward, generator, critic, optimizers, data)

    late = Net(2)  # it joins in mid-run, under one optimizer with a model that has another
    late = fabric.setup(late)
    both = fabric.setup_optimizers(adam(late, critic))
    for x, y in data:
        both.zero_grad()
        fabric.backward(F.mse_loss(critic(late.encode(x)), y))
        both.step()
    play(fabric.backward, generator, critic, optimizers, data)
    content = saved(fabric, generator=generator, critic=critic, late=late)
    return [content[name] for name in ("generator", "critic", "late")], averaged_state_dict(
        L.load_checkpoint("state.ckpt")
    )


@setups(1, 2, strategies=EVERY)
def test_several_models_and_optimizers_match_a_plain_loop(setup):
    generator, critic, late, data = Net(0), Net(1), Net(2), loader(9, 2 * setup.world)
    optimizers, both = [adam(generator), adam(critic)], adam(late, critic)
    play(torch.Tensor.backward, generator, critic, optimizers, data)
    for x, y in data:
        both.zero_grad()
        F.mse_loss(critic(late.encode(x)), y).backward()
        both.step()
    play(torch.Tensor.backward, generator, critic, optimizers, data)
    close_on_all(
        setup.run(gan), ([network.state_dict() for network in (generator, critic, late)], generator.state_dict())
    )


def two_large_models(setup):
    fabric, (x, y) = make(setup), samples(4)
    with fabric.init_module():
        first, second = Net(0), Net(1)
        first.ballast = nn.Sequential(*(nn.Embedding(2**21, 1) for _ in range(3)))  # more than is built in memory
    first, second = fabric.setup(first), fabric.setup(second)
    optimizer = fabric.setup_optimizers(adam(first, second))
    fabric.backward(F.mse_loss(second(first(x[fabric.global_rank :: 2])), y[fabric.global_rank :: 2]))
    optimizer.step()
    rows = [len(model.blocks[0].linear.weight.to_local()) for model in (first, second)]
    outputs = second(first(x)).detach()
    fabric.teardown()
    return outputs, rows


def test_a_model_that_joins_one_too_large_to_be_whole_is_sharded_too():
    first, second, (x, y) = Net(0), Net(1), samples(4)
    F.mse_loss(second(first(x)), y).backward()
    adam(first, second).step()
    outputs = second(first(x))
    assert_close(Setup("fsdp", 2).run(two_large_models), [(outputs, [3, 3]), (outputs, [2, 2])])


ROWS = [(0, 1), (1, 4), (4, 4)]  # the last rank's loss is a mean over nothing


def by_tokens_then_bare(setup):
    fabric, model, (x, y) = make(setup), Net(), samples(6)
    bare = adam(model)
    model, optimizer = fabric.setup(model, bare)
    start, stop = ROWS[fabric.global_rank]
    fabric.backward(F.mse_loss(model(x[start:stop]), y[start:stop]), num_items=stop - start)
    optimizer.step()
    optimizer.zero_grad()
    fabric.backward(F.mse_loss(model(x[:0]), y[:0]), num_items=0)
    optimizer.step()
    F.mse_loss(model(x[fabric.global_rank :: 3]), y[fabric.global_rank :: 3]).backward()
    bare.step()
    return saved(fabric, model=model)["model"]


@setups(3)
def test_num_items_and_a_loop_that_bypasses_fabric(setup):
    model, (x, y) = Net(), samples(6)
    optimizer = adam(model)
    for rows in (4, 6):
        optimizer.zero_grad()
        F.mse_loss(model(x[:rows]), y[:rows]).backward()
        optimizer.step()
    close_on_all(setup.run(by_tokens_then_bare), model.state_dict())


def streams_and_line_search(setup):
    fabric, model, (x, y) = make(setup), Net(), samples(5)
    model, optimizer = fabric.setup(model, torch.optim.LBFGS(model.parameters(), 1, 3, line_search_fn="strong_wolfe"))
    stream = (index for index in ([0, 2, 4], [1])[fabric.global_rank])
    for index in fabric.setup_dataloaders(stream):

        def closure(index=index):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x[index]), y[index])
            fabric.backward(loss)
            return loss

        optimizer.step(closure)
    return model.state_dict()


def test_streams_of_unequal_length_and_a_line_search():
    model, (x, y) = Net(), samples(5)
    optimizer = torch.optim.LBFGS(model.parameters(), 1, 3, line_search_fn="strong_wolfe")
    for rows in ([0, 1], [2], [4]):

        def closure(rows=rows):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x[rows]), y[rows])
            loss.backward()
            return loss

        optimizer.step(closure)
    for result in Setup("ddp", 2).run(streams_and_line_search):
        assert_close(result, model.state_dict(), 1e-4)


# Evaluation and collectives


@torch.no_grad()
def evaluate(setup):
    fabric = make(setup)
    model, data = fabric.setup(Net()), fabric.setup_dataloaders(loader(7, 2))
    total = fabric.all_reduce(sum(model(x).sum() for x, _ in data), reduce_op="sum")
    within = sum(fabric.all_reduce(model(x).sum(), reduce_op="sum") for x, _ in data)
    rows = torch.cat([fabric.all_gather(model(x)).flatten(0, 1) for x, _ in data])
    for _ in fabric.setup_dataloaders(loader(1, 1)):  # a validation after a step in which two ranks had fillers
        fabric.barrier()
        nested = fabric.all_reduce(sum(model(x).sum() for x, _ in data), reduce_op="sum")
    return total, within, nested, rows[:7], len(rows) == 7 or not fabric.is_global_zero


@setups(3, strategies=["ddp", "fsdp"])
def test_evaluation_counts_each_sample_once(setup):
    outputs = Net()(samples(7)[0]).detach()
    close_on_all(setup.run(evaluate), (*[outputs.sum()] * 3, outputs, True))


def collectives(setup):
    rows = Rows()
    fabric = make(setup, loggers=[rows, L.loggers.CSVLogger("logs")])
    rank = fabric.launch(lambda fabric, offset: fabric.global_rank + offset, offset=0)
    with fabric.rank_zero_first():
        was_there = Path("cache").exists()
        Path("cache").touch()
    fabric.log("a", torch.tensor(rank + 1.0), step=3)
    fabric.log_dict({"b": 2})
    local = torch.tensor(rank + 2.0, requires_grad=True)
    (fabric.all_gather(local, sync_grads=True) * (rank + 1)).sum().backward()
    names = ("mean", "sum", "max", "min", "product")
    reductions = [fabric.all_reduce(local.clone(), reduce_op=name).item() for name in names]
    with torch.inference_mode():
        count = torch.tensor(rank + 1)
    fabric.all_reduce({"own": local, "count": count}, reduce_op="sum")
    assert (local, count) == (5, 3)  # in place
    torch.manual_seed(0)
    data = fabric.setup_dataloaders(loader(4, 2))
    draws = [torch.rand(()).item(), *(torch.rand(()).item() for _ in data)]
    return {
        "shared": (
            fabric.broadcast(f"from {rank}", src=1),
            fabric.all_gather({"n": rank, "v": np.array([rank, 5])})["v"].tolist(),
            reductions,
            local.grad.item(),
            fabric.loggers[1].version,
        ),
        "own": (was_there, rows.rows),
        "draws": draws,
    }


def test_collectives_logging_and_random_draws():
    first, second = Setup("ddp", 2).run(collectives)
    assert first["shared"] == second["shared"] == ("from 1", [[0, 5], [1, 5]], [2.5, 5, 3, 2, 6], 3, 0)
    assert first["own"] == (False, [{"step": 3, "a": 1}, {"step": None, "b": 2}])
    assert second["own"] == (True, [])
    assert Path("logs/lightning_logs/version_0/metrics.csv").read_text().splitlines()[1] == "1.0,,3"
    assert first["draws"][0] == second["draws"][0]  # a split of the data would be the same
    assert first["draws"][1] != second["draws"][1]  # noise in the loop is not


# Checkpoints


def resumable(setup, noise, load_from=None):
    fabric, model, ema = make(setup), Net(seed=5 if load_from else 0), EMA(0.5, warmup=True)
    model, optimizer = fabric.setup(model, adam(model), ema=ema)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    data = fabric.setup_dataloaders(loader(18, 3, shuffle=True))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": data, "step": 0}
    if load_from:
        assert fabric.load(load_from, state) == {"note": Path("a")}
    while state["step"] < 6:
        for index, (x, y) in enumerate(data):
            fabric.backward(F.mse_loss(model(x + torch.randn_like(x) if noise else x), y) * setup.world / 2)
            if setup.world == 1 and index % 2 == 0:  # two batches an update, on one process or two
                continue
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            state["step"] += 1
            if not load_from and state["step"] in (2, 3):
                fabric.save(f"{state['step']}.ckpt", {**state, "note": Path("a")})
    return saved(fabric, model=model)["model"], averaged_state_dict(L.load_checkpoint("state.ckpt"))


def unbroken_and_resumed(setup):
    return [resumable(setup, True, path) for path in (None, "2.ckpt", "3.ckpt")]


@setups(1, 2, strategies=["disk", "zero2", "fsdp"])
def test_a_resume_is_exact_in_and_after_an_epoch(setup):
    for unbroken, *resumed in setup.run(unbroken_and_resumed):
        assert_close(resumed, [unbroken] * 2, 0)


def test_a_sharded_checkpoint_resumes_under_other_strategies():
    [expected, _] = Setup("fsdp", 2).run(resumable, False)
    assert Path("2.ckpt").is_dir()
    for setup in (ALONE, Setup("disk", 1), Setup("zero2", 2)):
        close_on_all(setup.run(resumable, False, "2.ckpt"), expected)


def test_a_folders_optimizer_state_stays_on_disk_until_it_is_loaded():
    fabric, model = make(Setup("disk", 1)), Net()
    model, optimizer = fabric.setup(model, adam(model))
    fabric.backward(model(samples(1)[0]).sum())
    optimizer.step()
    fabric.save("run.ckpt", {"model": model, "optimizer": optimizer})
    moment = open_checkpoint("run.ckpt", True)["optimizer"]["state"]["blocks.0.linear.weight"]["exp_avg"]
    assert isinstance(moment, StoredTensor)
    assert_close(moment.read(), optimizer.state_dict()["state"][0]["exp_avg"].clone(), 0)


def test_disk_offload_loads_a_file_without_holding_it_and_hands_back_real_tensors():
    source, alone, fabric, model = Net(3), make(ALONE), make(Setup("disk", 1)), Net()
    extras = {"recent": deque([torch.ones(2)]), "callbacks": [torch.ones(3)]}
    alone.save("run.ckpt", {"model": source, **extras})
    torch.save(source.state_dict(), "raw.pt")
    for saved in (open_saved_dict("run.ckpt", True, "streamed")["model"], open_saved_dict("raw.pt", True, "streamed")):
        assert isinstance(saved["blocks.0.linear.weight"], StoredTensor)
    model = fabric.setup(model)
    for path in ("run.ckpt", "folder.ckpt"):
        fabric.save("folder.ckpt", {"model": model, **extras})
        rest = fabric.load(path, {"model": model})
        assert [(type(tensor), tensor.sum()) for [tensor] in rest.values()] == [(torch.Tensor, 2), (torch.Tensor, 3)]
    assert_close(model.state_dict(), source.state_dict(), 0)


def by_state_dicts(fabric=None):
    """Two steps, a third, and then back to after the second for another. Without a Fabric it is the plain loop."""
    model, optimizer = (net := Net()), adam(net)
    if fabric is not None:
        model, optimizer = fabric.setup(model, optimizer)
    for step in range(4):
        if step == 2:
            kept = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
            kept = kept if fabric is None else saved(fabric, **kept)
        if step == 3:
            assert model.load_state_dict(kept["model"]) == ([], [])
            optimizer.load_state_dict(kept["optimizer"])
        (torch.Tensor.backward if fabric is None else fabric.backward)(model(samples(4)[0]).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    states = copy.deepcopy((dict(model.state_dict()), optimizer.state_dict()["state"]))
    if fabric is not None:
        fabric.teardown()
    return states, model(samples(4)[0]).detach()


def by_state_dicts_under(setup):
    return by_state_dicts(make(setup))


@setups(1, 2, strategies=["disk", "zero2", "fsdp"])
def test_state_dicts_are_whole_and_load_back_and_the_model_outlives_teardown(setup):
    close_on_all(setup.run(by_state_dicts_under), by_state_dicts())


def test_raw_weights_filters_and_strictness():
    fabric, source, ema = make(ALONE), Net(3), EMA(1.0)
    with torch.device("meta"):
        model = Net()
        model.scale = nn.Parameter(torch.ones(2))
    model, optimizer = fabric.setup(model, adam(model), ema=ema)
    with pytest.raises(ConfigurationError, match=r"\['scale'\] came on the meta device"):
        model(samples(1)[0])
    torch.save(source.state_dict(), "raw.pt")
    with pytest.raises(ConfigurationError, match=r"Missing: \['scale'\]"):
        fabric.load_raw("raw.pt", model)
    fabric.load_raw("raw.pt", model, strict=False)
    source.scale = nn.Parameter(torch.ones(2))
    torch.save(source.state_dict(), "raw.pt")
    for _ in range(2):  # the average follows the weights that are loaded, also once it has begun
        fabric.load_raw("raw.pt", model)
        fabric.backward(model(samples(1)[0]).sum())
        optimizer.step()
        with ema.averaged():
            assert_close(model.state_dict(), source.state_dict(), 0)

    fabric.save("part.ckpt", {"model": model, "body": model.blocks}, {"model": lambda name, _: "head" in name})
    content = torch.load("part.ckpt", weights_only=True)
    assert list(content["model"]) == ["head.weight", "head.bias"]
    assert_close(content["body"], model.blocks.state_dict(), 0)
    with pytest.raises(KeyError, match="Did you mean 'model'"):
        fabric.load("part.ckpt", {"modle": model})
    torch.save({"object": Net()}, "code.pt")
    with pytest.raises(RuntimeError, match="would run code"):
        fabric.load("code.pt")


# Lightning


def lightning_script(fabric, path=None):
    fabric.launch()
    with fabric.init_module():
        model = Net(seed=7 if path else 0)
    optimizer = adam(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    model, optimizer, scheduler = fabric.setup(model, optimizer, scheduler=scheduler)
    state, seen = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}, []
    if path:
        fabric.load(path, state)
    for x, y in fabric.setup_dataloaders(loader(8, 2)):
        output = model(x)
        fabric.backward(F.mse_loss(output, y))
        seen.append((output.dtype, fabric.clip_gradients(model, optimizer, max_norm=1.0).item()))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        state["step"] += 1
    fabric.save(f"{type(fabric).__module__}.ckpt", state)
    return model.state_dict(), [norm for _, norm in seen], seen[0][0] == torch.float32, state["step"]


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-6), ("bf16-mixed", 2e-2), ("bf16-true", 2e-2)])
def test_a_lightning_script_gives_the_same_and_its_checkpoint_resumes(precision, tolerance):
    import lightning  # not at the top, for every rank imports this file

    for path in (None, "theirs.ckpt"):
        theirs, ours = (
            lightning_script(library.Fabric(accelerator="cpu", precision=precision), path) for library in (lightning, L)
        )
        assert_close(ours, theirs, tolerance)
        os.replace("lightning.fabric.fabric.ckpt", "theirs.ckpt")


def test_the_signatures_are_lightnings():
    import lightning

    absent = {"accelerator", "run", "sharded_model"}
    for name, theirs in vars(lightning.Fabric).items():
        if name[0] != "_" and name not in absent:
            assert name in dir(make(ALONE)), name
            if callable(theirs):
                wanted, offered = (
                    inspect.signature(getattr(library.Fabric, name)).parameters for library in (lightning, L)
                )
                wanted = {
                    key: parameter.default
                    for key, parameter in wanted.items()
                    if key not in ("_reapply_compile", "function")
                }
                assert [(key, offered[key].default) for key in offered if key in wanted] == list(wanted.items()), name


def overflowing(setup):
    fabric, model, ema = make(setup, precision="16-mixed"), Net(), EMA(0.5)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1), ema=ema)
    for step, (x, y) in enumerate(fabric.setup_dataloaders(loader(8, 4 // setup.world))):
        is_spoilt = step == 0 and fabric.global_rank == setup.world - 1
        fabric.backward(F.mse_loss(model(x), y) * (float("inf") if is_spoilt else 1))
        fabric.clip_gradients(model, optimizer, clip_val=0.2)
        optimizer.step()
        optimizer.zero_grad()
    return saved(fabric, model=model)["model"], ema.steps[""]


@setups(1, 2, strategies=["ddp", "fsdp"])
def test_an_overflow_on_one_rank_skips_the_step_and_the_average(setup):
    model, (x, y) = Net(), samples(8)
    F.mse_loss(model(x[4:]), y[4:]).backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.2)
    torch.optim.SGD(model.parameters(), 0.1).step()
    for result in setup.run(overflowing):
        assert_close(result, (model.state_dict(), 1), 1e-3)


# Launching, and the objects that come back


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


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@setups(2)
def test_on_gpus(setup):
    close_on_all(setup.run(on_gpus), lightning_script(make(ALONE))[0])


def on_gpus(setup):
    fabric, model = L.Fabric(accelerator="cuda", devices=2, strategy=setup.strategy), Net()
    model, optimizer = fabric.setup(model, adam(model))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    for x, y in fabric.setup_dataloaders(loader(8, 1)):
        assert x.device == fabric.device
        fabric.backward(F.mse_loss(model(x), y))
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return saved(fabric, model=model)["model"]
