"""The Mesh and the Layout, also with a tensor axis and with weights that are split by columns."""

import itertools

import pytest
import torch
from torch import nn

from fulmen.strategies import FSDPStrategy, ShardedStrategy
from fulmen.strategies.comm.mesh import MeshSizes, build_mesh
from fulmen.strategies.engine.layout import ROWS, Layout, Partition, Split
from fulmen.strategies.engine.shards import consolidate
from support.matrix import Setup
from support.sharding import Net, loader

COLUMNS = Split("tensor", 1)
SPLITS = [(), (ROWS,), (COLUMNS,), (COLUMNS, ROWS), (Split("tensor", 0), ROWS)]


def test_ranks_are_laid_out_with_the_tensor_axis_innermost():
    sizes = MeshSizes(replicate=2, shard=3, tensor=2)
    assert (sizes.world, sizes.data) == (12, 6)
    assert [tuple(sizes.coordinates(rank).values()) for rank in range(12)] == list(
        itertools.product(range(2), range(3), range(2))
    )


def test_parts_are_those_of_torch_chunk():
    whole = torch.arange(35).view(5, 7)
    sizes = MeshSizes(shard=3, tensor=2)
    for rank in range(6):
        expected = whole.chunk(2, dim=1)[rank % 2].chunk(3, dim=0)[rank // 2]
        assert torch.equal(Partition((COLUMNS, ROWS), sizes, rank).local(whole), expected)


@pytest.mark.parametrize("splits", SPLITS, ids=str)
@pytest.mark.parametrize("has_owner", [False, True])
@pytest.mark.parametrize("shape", [(5, 7), (1, 1)])
def test_every_element_counts_once_in_a_norm(splits, has_owner, shape):
    sizes, parameter = MeshSizes(replicate=2, shard=3, tensor=2), torch.zeros(shape)
    counts = torch.zeros(shape)
    for rank in range(sizes.world):
        layout = Layout(sizes, rank)
        for split in splits:
            layout.split([parameter], split)
        if has_owner:
            layout.assign_owner([torch.zeros(1)])  # so that the owner is not rank 0
            layout.assign_owner([parameter])
        if layout.counts_in_norm(parameter):
            layout.partition(parameter).local(counts).add_(1)
    assert torch.equal(counts, torch.ones(shape))


def on_a_mesh(setup):
    trainer = setup.trainer()
    trainer.strategy.connect()
    world = trainer.strategy.mesh.world
    mesh = build_mesh(world, MeshSizes(shard=2, tensor=2))
    total = torch.tensor(float(world.rank))
    mesh.tensor.sum_tensors([total])
    of_last = torch.tensor(world.rank)
    mesh.data.broadcast_tensors([of_last], source=1)
    members = {name: getattr(mesh, name).gather(world.rank, name) for name in ("data", "replicate", "shard", "tensor")}

    whole = torch.arange(35.0).view(5, 7)
    for splits in SPLITS[1:]:
        partition = Partition(splits, mesh.sizes, world.rank)
        saved = consolidate({"weight": partition.as_shard(partition.local(whole).clone(), whole.shape)}, world)
        assert saved["weight"].is_meta if world.rank else torch.equal(saved["weight"], whole)
        completed = torch.zeros_like(whole)
        partition.local(completed).copy_(partition.local(whole))
        partition.complete([completed], world)
        assert torch.equal(completed, whole)
    return members, total.item(), of_last.item()


def test_a_mesh_with_a_tensor_axis_has_separate_groups_and_assembles_split_tensors():
    for rank, (members, total, of_last) in enumerate(Setup("ddp", 4).run(on_a_mesh)):
        same_part, same_batch = [rank % 2, rank % 2 + 2], [rank // 2 * 2, rank // 2 * 2 + 1]
        assert members == {"data": same_part, "replicate": [rank], "shard": same_part, "tensor": same_batch}
        assert (total, of_last) == (sum(same_batch), same_part[1])


def describe(layout, module):
    return {
        name: (layout.partition(parameter).region(parameter.shape), layout.owner(parameter))
        for name, parameter in module.named_parameters()
    }


class ReportsLayout(Net):
    def on_train_end(self):
        self.described = describe(self.trainer.strategy.layout, self)


class WholeTensorSGD(torch.optim.SGD):
    """Only torch's own classes are known to treat each element alone."""


def planned_and_real(setup):
    for kind, optimizer in itertools.product([ShardedStrategy, FSDPStrategy], [torch.optim.SGD, WholeTensorSGD]):
        module = ReportsLayout(optimizer, lr=0.1)
        trainer = setup.trainer(strategy=kind())
        layout = trainer.strategy.layout_for(module, [module.configure_optimizers()], 3, trainer.global_rank)
        planned = describe(layout, module)
        trainer.fit(module, loader(setup))
        assert planned == module.described
        assert len({owner for _, owner in planned.values()} - {None}) > 1


def test_the_layout_that_the_planner_reads_is_that_of_a_real_run():
    Setup("zero2", 3).run(planned_and_real)


def test_the_state_of_a_whole_weight_is_split_only_where_the_mesh_shards():
    weight = nn.Parameter(torch.zeros(4, 2))
    assert Layout(MeshSizes(replicate=2), 1).state_partition(weight).local(weight).shape == (4, 2)
    assert Layout(MeshSizes(shard=2), 1).state_partition(weight).region(weight.shape) == (slice(2, 4), slice(0, 2))
