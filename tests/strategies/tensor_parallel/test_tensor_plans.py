"""Plans and sizes that are refused before any process starts work."""

import pytest
from torch import nn

import fulmen as L
from fulmen.strategies import ModelParallelStrategy
from support.models.tensor_parallel import PLAN, Net


def layout(plan, module=None, size=2, **options):
    return ModelParallelStrategy(tensor_parallel_size=size, plan=plan, **options).layout_for(
        module or Net(), [], 2 * size, 1
    )


def test_a_layout_has_the_columns_and_rows_of_each_peer():
    module = Net()
    found = layout(PLAN, module, sharded=True)
    regions = {name: found.partition(weight).region(weight.shape) for name, weight in module.named_parameters()}
    assert regions["blocks.0.up.weight"] == (slice(4, 6), slice(0, 4))
    assert regions["blocks.0.down.weight"] == (slice(0, 2), slice(4, 8))
    assert regions["blocks.0.down.bias"] == (slice(0, 2),)
    assert regions["head.weight"] == (slice(0, 7), slice(0, 4))


@pytest.mark.parametrize(
    ("plan", "size", "message"),
    [
        ({"blocks.*.upp": "colwise"}, 2, r"'blocks.\*.upp' matches no layer.*Did you mean 'blocks.\*.up'"),
        ({"up": "colwise"}, 2, r"Did you mean 'blocks.\*.up'"),
        ({"head": "columnwise"}, 2, "Did you mean 'colwise'"),
        ({"blocks.0": "colwise"}, 2, "a Block.*such as 'blocks.0.up'"),
        (PLAN | {"blocks.0.*p": "rowwise"}, 2, "Several of the plan's patterns split blocks.0.up"),
        ({"head": "colwise_gather_output"}, 5, r"head.weight \[7, 4\] is too small to give each of 5"),
        (PLAN, 3, r"does not divide the 8 output features of blocks.0.up.*\[1, 2, 4, 8\]"),
    ],
)
def test_a_wrong_plan_is_named_with_its_remedy(plan, size, message):
    with pytest.raises(ValueError, match=message):
        layout(plan, size=size)


def test_heads_must_divide():
    module = Net(width=6)
    module.blocks[0].head_dim = 4
    with pytest.raises(ValueError, match=r"does not divide the 3 heads of blocks.0.up.*\[1, 3\]"):
        layout(PLAN, module)


def test_a_tied_weight_is_split_in_one_way():
    module = Net()
    module.head.weight = module.embedding.weight
    with pytest.raises(ValueError, match=r"embedding\.weight and head\.weight are one tied weight"):
        layout({"embedding": "embedding_colwise", "head": "vocabulary_colwise"}, module)


def test_a_layer_that_needs_its_whole_weight_is_refused():
    module = Net()
    nn.utils.parametrizations.weight_norm(module.blocks[0].up)
    with pytest.raises(ValueError, match=r"blocks\.0\.up, which is .*parametrized"):
        layout(PLAN, module)


def test_the_sizes_must_divide_the_processes():
    with pytest.raises(ValueError, match=r"the 6 processes.*6 x 1, 3 x 2, 2 x 3, 1 x 6"):
        L.Trainer(accelerator="cpu", devices=6, strategy=ModelParallelStrategy(tensor_parallel_size=4))
    trainer = L.Trainer(accelerator="cpu", devices=6, strategy=ModelParallelStrategy(data_parallel_size=2))
    assert trainer.strategy.distributed_sampler_kwargs == {"num_replicas": 2, "rank": 0}
