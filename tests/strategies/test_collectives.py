"""The collectives on `trainer.strategy`: filler batches, and Lightning's ways of calling them."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import fulmen as L
from support.matrix import Setup, setups


class Gathers(L.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen = []

    def training_step(self, batch, batch_idx):
        strategy, value = self.trainer.strategy, batch.sum()
        results = (
            strategy.all_gather(value).tolist(),
            strategy.reduce(value, "sum").item(),
            strategy.reduce(value).item(),
        )
        assert results[0] == self.all_gather(value).tolist()
        if not self.trainer.is_filler_batch:
            self.seen.append(results)
        return self.weight * value

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def gather_three_samples(setup):
    module, data = Gathers(), DataLoader(torch.tensor([1.0, 4.0, 2.0]))
    setup.trainer().fit(module, data, data)
    return module.seen


@setups(2)
@pytest.mark.filterwarnings("ignore:Full sharding found no repeated blocks")
def test_a_filler_batch_counts_in_neither_all_gather_nor_reduce(setup):
    full, last = ([1.0, 4.0], 5.0, 2.5), ([2.0], 2.0, 2.0)
    assert setup.run(gather_three_samples) == [[full, last] * 2, [full] * 2]


def lightnings_forms(setup):
    strategy = setup.trainer().strategy
    strategy.connect()
    value = torch.tensor([strategy.global_rank + 2.0])
    assert strategy.all_gather(value, group=None).tolist() == [[2.0], [3.0]]
    assert strategy.all_gather(value, dist.group.WORLD).tolist() == [[2.0], [3.0]]

    leaf = value.clone().requires_grad_()
    strategy.all_gather(leaf, None, True).sum().backward()
    assert leaf.grad.item() == 2

    assert strategy.reduce(value, None, "sum").item() == 5
    assert strategy.reduce(value, group=None).item() == 2.5
    expected = {dist.ReduceOp.SUM: 5, dist.ReduceOp.AVG: 2.5, dist.ReduceOp.MAX: 3, "min": 2, "PRODUCT": 6, None: 5}
    assert {operation: strategy.reduce(value, reduce_op=operation).item() for operation in expected} == expected

    with pytest.raises(ValueError, match=r"For a sub-group, call torch\.distributed"):
        strategy.reduce(value, dist.new_group([0, 1]))
    with pytest.raises(ValueError, match="Did you mean 'mean'"):
        strategy.reduce(value, reduce_op="meen")


def test_lightnings_forms_of_all_gather_and_reduce():
    Setup("ddp", 2).run(lightnings_forms)
