"""Full sharding: which blocks it finds, what a step may do with them, and models that no rank could hold."""

import copy
import resource
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.distributed.fsdp import ShardingStrategy
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import fulmen as L
from fulmen.strategies import FSDPStrategy
from fulmen.strategies.common.blocks import find_blocks
from fulmen.strategies.engine.meta_init import DiskBackedInit
from support.matrix import Setup, assert_close, setups, weights
from support.models.sharded import CallsParts, Penalty
from support.proc import needs_proc, peak_resident_mib
from support.ranks import run_ranks
from support.sharding import Block, Net, compare, global_batches, held_bytes, loader, refused, run_checks, samples

# Finding blocks


class Residual(Block):
    pass


class Down(Block):
    pass


class Holder(nn.Module):
    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        raise NotImplementedError


def stack(cls, count, container=nn.ModuleList):
    blocks = [cls() for _ in range(count)]
    return nn.Sequential(*blocks) if container is nn.Sequential else container(blocks)


def found(model, policy="auto"):
    names = {module: name for name, module in model.named_modules()}
    return [names[block] for block in find_blocks(model, policy, "policy")]


def test_repeated_blocks_are_found():
    gpt = Holder(embedding=nn.Embedding(9, 3), blocks=stack(Block, 4), head=nn.Linear(3, 9))
    assert found(gpt) == [f"blocks.{index}" for index in range(4)]
    stages = {name: stack(Residual, 2, nn.Sequential) for name in ("a", "b", "c")}
    assert found(Holder(stem=nn.Conv2d(3, 3, 1), **stages)) == [f"{name}.{i}" for name in "abc" for i in range(2)]
    unet = Holder(down1=Down(), down2=Down(), middle=Block(), up1=Residual(), up2=Residual())
    assert found(unet) == ["down1", "down2", "up1", "up2"]
    twins = Holder(student=Holder(blocks=stack(Block, 3)), teacher=Holder(blocks=stack(Block, 3)))
    assert found(twins) == [f"{name}.blocks.{i}" for name in ("student", "teacher") for i in range(3)]
    nested = Holder(levels=nn.ModuleList(stack(Block, 2) for _ in range(2)))
    assert found(nested) == ["levels.0.0", "levels.0.1", "levels.1.0", "levels.1.1"]
    assert found(nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))) == ["0", "2"]
    assert found(Holder(only=nn.Linear(3, 3))) == []


def test_blocks_are_given_by_class_or_predicate():
    model = Holder(first=Down(), rest=stack(Residual, 2))
    assert found(model, {Down}) == found(model, Down) == ["first"]
    assert found(model, {Block}) == ["first", "rest.0", "rest.1"]
    assert found(model, lambda layer: type(layer) is Residual) == ["rest.0", "rest.1"]
    assert found(model, partial(size_based_auto_wrap_policy, min_num_params=40)) == ["first", "rest.0", "rest.1"]
    with pytest.raises(ValueError, match="matches no layer"):
        found(model, {nn.Conv1d})
    with pytest.raises(ValueError, match="set of classes or a predicate"):
        found(model, "Block")


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(ValueError, match="'FULL_SHARD'"):
        FSDPStrategy(sharding_strategy="FULL_SHARDS")
    with pytest.raises(ValueError, match="belongs to ShardedStrategy"):
        FSDPStrategy(master_weights=True)
    with pytest.raises(ValueError, match="with 4 in all"):
        L.Trainer(accelerator="cpu", devices=4, strategy=FSDPStrategy(device_mesh=(2, 3)))


# What a step may do


class Ties(Net):
    def build(self):
        self.blocks[2].up.weight = self.blocks[0].up.weight
        self.blocks[1].gate = self.head
        self.blocks[1].scale = nn.Parameter(torch.tensor(0.5, device="cpu"))
        self.blocks.append(self.blocks[0])

    def forward(self, x):
        return super().forward(x) * self.blocks[1].scale


class ChangesOutputsInPlace(Net):
    """On three dimensions a linear layer returns a view."""

    def build(self):
        self.blocks = nn.Sequential(nn.Linear(3, 5), nn.ELU(inplace=True), nn.Linear(5, 3), nn.ELU(inplace=True))

    def forward(self, x):
        return super().forward(x[None])[0]


@dataclass
class Output:
    value: torch.Tensor


class Router(Block):
    def forward(self, x):
        output = Output(super().forward(x))
        self.kept_loss = self.gate(output.value).square().mean()
        return output


class KeepsALossInside(Net):
    def build(self):
        self.blocks = nn.ModuleList([Router(), Router()])

    def forward(self, x):
        return self.head(self.blocks[1](self.blocks[0](self.stem(x)).value).value)

    def loss(self, batch):
        return super().loss(batch) + sum(block.kept_loss for block in self.blocks)


class RecomputesItself(Net):
    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=self.options["reentrant"])
        return self.head(x)


class HasATeacher(Net):
    """The teacher's slices follow the student's, between steps and after an evaluation."""

    def build(self):
        self.teacher = copy.deepcopy(self.blocks).requires_grad_(False)

    def before_update(self, step, optimizer):
        with torch.no_grad():
            self.teacher(samples(2))
            for follower, leader in zip(self.teacher.parameters(), self.blocks.parameters(), strict=True):
                follower.data.lerp_(leader.data, 0.5)

    def loss(self, batch):
        return super().loss(batch) + (self.blocks(batch) - self.teacher(batch.flip(1))).square().mean()


class Attends(Net):
    """Attention reads its output layer's weight without calling it, and an LSTM keeps a list of its own."""

    def build(self):
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(3, 1, 5, 0.0, batch_first=True) for _ in range(2)))
        self.memories = nn.ModuleList([nn.LSTM(3, 3), nn.LSTM(3, 3)])

    def forward(self, x):
        x = self.blocks(torch.stack([x, self.stem(x)], 1)).transpose(0, 1)
        return self.head(self.memories[1](self.memories[0](x)[0])[0][-1])


STEPS = [CallsParts, Ties, ChangesOutputsInPlace, KeepsALossInside, HasATeacher, Attends]
STEPS += [partial(Penalty, order=order) for order in (1, -1)]
STEPS += [partial(RecomputesItself, reentrant=reentrant) for reentrant in (False, True)]


def steps(setup, **options):
    for make in STEPS:
        compare(setup, make, rounds=2, strategy=FSDPStrategy(**options), clip=0.5)


def steps_on_blocks_that_stay_gathered(setup):
    steps(setup, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP)


def steps_on_nested_and_recomputed_blocks(setup):
    for make in (CallsParts, Ties, partial(Penalty, order=1)):
        compare(setup, make, rounds=2, strategy=FSDPStrategy(auto_wrap_policy={Block, nn.Linear}))
        compare(setup, make, rounds=2, strategy=FSDPStrategy(activation_checkpointing_policy={Block}))


class Normalises(Net):
    def build(self):
        self.blocks = nn.Sequential(*(nn.Sequential(nn.BatchNorm1d(3), Block()) for _ in range(2)))


def buffers(setup):
    modules = {name: Normalises() for name in ("ddp", "fsdp")}
    for name, module in modules.items():
        setup.trainer(strategy=name).fit(module, loader(setup), loader(setup))
    assert_close(modules["fsdp"].state_dict(), modules["ddp"].state_dict(), 1e-4)
    assert modules["fsdp"].blocks[0][0].num_batches_tracked == 3


@setups(2, 3, strategies=["fsdp"], thorough=["fsdp-2"])
def test_steps_equal_a_plain_loop(setup):
    on_two = [steps_on_blocks_that_stay_gathered, steps_on_nested_and_recomputed_blocks, buffers]
    run_checks(setup, on_two if setup.world == 2 else [steps])


class NotesLayout(Net):
    def on_before_backward(self, loss):
        assert isinstance(self.blocks[0].up.weight, DTensor)
        sharded = self.trainer.strategy._between_runs
        self.is_gathered = all(whole.untyped_storage().nbytes() for whole in sharded.weights[0].wholes)

    def on_train_end(self):
        weight = self.blocks[0].up.weight
        self.rows = len(weight.to_local())
        self.timeouts = {
            group._get_backend(self.device).options._timeout for group in weight.device_mesh.get_all_groups()
        }


def hybrid(options, devices, make_optimizer):
    setup = Setup("fsdp", 4)
    trainer, module, reference = compare(
        setup, NotesLayout, rounds=4, accumulate=2, clip=0.5, strategy=FSDPStrategy(**options), **devices
    )
    assert (module.rows, module.is_gathered) == ([3, 2][trainer.global_rank % 2], not devices)
    assert module.timeouts == {trainer.strategy.group.timeout}
    assert_close(weights(trainer), dict(reference.state_dict()))

    trainer = setup.trainer(strategy=FSDPStrategy(device_mesh=(2, 2)))
    trainer.fit(Net(make_optimizer), loader(setup, 1))
    trainer.save_checkpoint("hybrid.ckpt")
    module, reference = Net(make_optimizer), Net(make_optimizer)
    resumed = setup.trainer(max_epochs=2, strategy=FSDPStrategy(device_mesh=(2, 2)))
    resumed.fit(module, loader(setup, 1), ckpt_path="hybrid.ckpt")
    reference.by_hand(global_batches(setup, 1) * 2)
    assert_close(module.state_dict(), reference.state_dict())


def test_two_replicas_of_two_shards():
    run_ranks(4, hybrid, {"sharding_strategy": "HYBRID_SHARD"}, {"devices": 2, "num_nodes": 2}, optim.Adam)


@pytest.mark.thorough
def test_two_replicas_of_two_shards_that_stay_gathered():
    run_ranks(4, hybrid, {"device_mesh": (2, 2), "sharding_strategy": "SHARD_GRAD_OP"}, {}, optim.Adafactor)


# Models that are built late


class BuildsLate(Net):
    def build(self):
        self.blocks = None

    def configure_model(self):
        if self.blocks is None:
            self.blocks = nn.Sequential(Block(), Block())


def on_meta(cls):
    with torch.device("meta"):
        return cls()


def initial_weights(setup):
    states = []
    for make in (partial(on_meta, Ties), BuildsLate):
        module, trainer = make(), setup.trainer()
        trainer.validate(module, loader(setup), verbose=False)
        states.append(dict(module.state_dict()))

    reference, module = Ties(), on_meta(Ties)
    setup.trainer().fit(module, loader(setup))
    reference.load_state_dict(states[0])
    reference.by_hand(global_batches(setup))
    assert_close(module.state_dict(), reference.state_dict())
    assert module.blocks[2].up.weight is module.blocks[0].up.weight
    return states


class LacksAnInitialiser(Net):
    def build(self):
        self.blocks[1].table = nn.Parameter(torch.ones(4, 3))


def from_a_checkpoint(setup):
    refused(setup, on_meta(LacksAnInitialiser), r"blocks\.1\.table.*meta device")
    torch.save({"state_dict": LacksAnInitialiser().state_dict()}, path := f"{setup}-{torch.distributed.get_rank()}.pt")
    module = on_meta(LacksAnInitialiser)
    setup.trainer().validate(module, loader(setup), ckpt_path=path, verbose=False)
    assert_close(module.state_dict(), LacksAnInitialiser().state_dict(), 0)


def built_late(setup):
    states = initial_weights(setup)
    from_a_checkpoint(setup)
    return states


@setups(2, 3, strategies=["fsdp"], thorough=["fsdp-3"])
def test_initial_weights_do_not_depend_on_the_ranks(setup):
    assert_close(setup.run(built_late), [initial_weights(Setup("auto", 1))] * setup.world, 0)


class Large(L.Module):
    """196 MiB, nearly all frozen, so that the weights are what fills the memory."""

    def __init__(self, late):
        super().__init__()
        torch.manual_seed(0)
        self.net = None
        if not late:
            self.configure_model()

    def configure_model(self):
        if self.net is None:
            self.net = nn.Sequential(nn.Linear(3, 1024), *(nn.Linear(1024, 1024) for _ in range(49)))
            self.net[:-1].requires_grad_(False)

    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.net(batch).square().mean())

    def configure_optimizers(self):
        return optim.SGD(self.net[-1].parameters(), lr=100)


def large(setup):
    compare(setup, Net)  # so that the code that a run needs is in memory already
    before, data = peak_resident_mib(), loader(setup, 1)
    setup.trainer().validate(module := on_meta(partial(Large, late=False)), data, verbose=False)
    first = module.net[1].weight.to_local().clone()
    growth = [peak_resident_mib() - before]
    with pytest.raises(ValueError, match="Go on with that Trainer"):
        setup.trainer(strategy="ddp").fit(module, data)

    module, trainer = Large(late=True), setup.trainer()
    before = peak_resident_mib()
    for epochs in (1, 2):
        trainer.max_epochs = epochs
        trainer.fit(module, data)
    loss = trainer.validate(module, data, verbose=False)[0]["loss"]
    growth.append(peak_resident_mib() - before)
    assert torch.equal(module.net[1].weight.to_local(), first)
    assert held_bytes(module.parameters()) < 70 * 2**20
    trainer.save_checkpoint("large.ckpt")
    return growth, loss


@needs_proc
def test_no_rank_holds_a_large_model_and_it_stays_sharded():
    setup = Setup("fsdp", 3)
    results = setup.run(large)
    reference = Large(late=False)
    optimizer, [batch] = reference.configure_optimizers(), global_batches(setup, 1)
    for _ in range(2):
        optimizer.zero_grad()
        reference.training_step(batch, 0).backward()
        optimizer.step()
    for growth, loss in results:
        assert max(growth) < 120  # a third is 65 MiB, and the heap grows by up to 32 between trims
        assert loss == pytest.approx(reference.training_step(batch, 0).item(), rel=1e-3)
    saved = L.load_checkpoint("large.ckpt")["state_dict"]
    assert all(torch.allclose(saved[name], value, atol=1e-5) for name, value in reference.state_dict().items())


def many_spilled_tensors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    spill = DiskBackedInit()
    with spill.building():
        layers = [nn.Embedding.from_pretrained(torch.full((128, 128), float(index))) for index in range(600)]
    assert sum(spill.holds(layer.weight) for layer in layers) > 300
    return [layer.weight.mean().item() for layer in layers]


def test_building_needs_few_open_files():
    assert run_ranks(1, many_spilled_tensors) == [list(range(600))]
