"""Fabric's loops against plain ones under every strategy."""

import copy
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import fulmen as L
from fulmen.callbacks import EMA, averaged_state_dict
from support.gpus import needs_two_gpus
from support.matrix import EVERY, Rows, Setup, assert_close, setups
from support.models.fabric import ALONE, Net, adam, close_on_all, lightning_script, loader, make, samples, saved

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


@setups(1, 3, strategies=EVERY, thorough=["zero1-3", "zero2_offload-3", "fsdp_offload-3"])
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


@setups(1, 2, strategies=EVERY, thorough=["zero1-2", "zero2-2", "fsdp-2"])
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


@setups(3, thorough=["zero1-3"])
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


@needs_two_gpus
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
