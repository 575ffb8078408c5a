"""Metrics and predictions count each sample once, under every strategy."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import fulmen as L
from support.matrix import Rows, assert_close, setups, weights
from support.ranks import RankFailure


class Evaluated(L.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))

    def training_step(self, batch, batch_idx):
        self.validation_step(batch, batch_idx)
        return self.blocks(torch.ones(1)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def numbers(count, batch_size=1):
    return DataLoader(torch.arange(count).float(), batch_size=batch_size)


def validate(setup, module, data):
    return setup.trainer().validate(module, data, verbose=False)


class Uneven(IterableDataset):
    def __iter__(self):
        return iter(torch.ones(3 - dist.get_rank()))


class LogsTheMean(Evaluated):
    def validation_step(self, batch, batch_idx):
        values = batch["x"] if isinstance(batch, dict) else batch
        self.log("mean", values.mean())
        self.log("synced", values.mean(), sync_dist=True)


@setups(2)
@pytest.mark.parametrize("data", [DataLoader(torch.ones(5)), DataLoader(Uneven())], ids=["dealt", "streams"])
def test_ranks_with_three_and_two_batches(setup, data):
    assert setup.run(validate, LogsTheMean(), data) == [[{"mean": 1, "synced": 1}]] * 2


@setups(1, 2, 3)
def test_the_mean_of_0_to_100(setup):
    assert setup.run(validate, LogsTheMean(), numbers(101, 8)) == [[{"mean": 50, "synced": 50}]] * setup.world


@setups(1, 2)
def test_dict_batches_weigh_by_their_size(setup):
    rows = [{"x": torch.tensor(value)} for value in [0.0] * 8 + [9.0]]
    loader = DataLoader(rows, batch_size=4)
    for data in (loader, list(loader)):
        assert setup.run(validate, LogsTheMean(), data)[0] == [{"mean": 1, "synced": 1}]


class LogsInAnotherOrder(Evaluated):
    def validation_step(self, batch, batch_idx):
        values = {"b": 10, "a": 1, "c": 7} if self.global_rank else {"a": 1, "b": 10}
        self.log_dict(values, on_epoch=True)


def fit_and_validate(setup):
    logger = Rows()
    trainer = setup.trainer(logger=logger, log_every_n_steps=1)
    trainer.fit(LogsInAnotherOrder(), numbers(2))
    return logger.rows, validate(setup, LogsInAnotherOrder(), numbers(2))


@setups(2)
def test_metrics_are_matched_by_name(setup):
    (rows, first), (_, second) = setup.run(fit_and_validate)
    assert first == second == [{"a": 1, "b": 10, "c": 7}]
    assert rows[0] == {"step": 0, "epoch": 0, "a_step": 1, "b_step": 10, "c_step": 7}


class Reductions(Evaluated):
    def __init__(self, gathers):
        import torchmetrics

        super().__init__()
        self.gathers, self.seen = gathers, []
        self.mean, self.values = torchmetrics.MeanMetric(), torchmetrics.CatMetric()
        self.ranking = torchmetrics.AUROC("binary")  # keeps lists of scores and of integer labels

    def validation_step(self, batch, batch_idx):
        if self.gathers:
            self.log("gathered", self.all_gather(batch).numel())
        self.seen += [] if self.trainer.is_filler_batch else batch.tolist()
        self.mean.update(batch)
        self.values.update(batch)
        self.ranking.update(batch / 10, (batch > 1).long())
        self.log("object", self.mean, on_step=False, on_epoch=True)
        self.log("logged", batch.mean(), on_step=False, on_epoch=True)
        for reduction in ("sum", "max", "min"):
            self.log(reduction, batch.sum(), reduce_fx=reduction, on_step=False, on_epoch=True)

    def on_validation_epoch_end(self):
        self.log("count", self.values.compute().numel())
        self.log("collected", self.all_gather(torch.tensor(self.seen)).mean())
        self.ranking.compute()

    on_train_epoch_end = on_validation_epoch_end


def reductions(setup, count, gathers):
    (validated,) = validate(setup, Reductions(gathers), numbers(count))
    trainer = setup.trainer()
    trainer.fit(Reductions(gathers), numbers(count))
    return validated, {name: value.item() for name, value in trainer.callback_metrics.items()}


@setups(1, 2, 3)
@pytest.mark.parametrize("count", [5, 1])
@pytest.mark.parametrize("gathers", [False, True], ids=["local", "all_gather"])
def test_each_sample_counts_once_and_a_filler_never(setup, count, gathers):
    mean = (count - 1) / 2
    expected = {"object": mean, "logged": mean, "collected": mean, "count": count}
    expected |= {"sum": mean * count, "max": count - 1, "min": 0}
    full, rest = divmod(count, setup.world)
    for validated, trained in setup.run(reductions, count, gathers):
        if gathers:  # in the last round, the ranks with data see only each other's
            assert validated.pop("gathered") == pytest.approx((full * setup.world**2 + rest**2) / count)
            del trained["gathered"]
        assert validated == trained == expected


class RecordsSamples(Evaluated):
    def validation_step(self, batch, batch_idx):
        self.seen += batch.tolist()


def seen_samples(setup):
    module = RecordsSamples()
    module.seen = []
    setup.trainer().fit(module, numbers(7), numbers(7))
    return module.seen


@setups(2, 3, strategies=["ddp"])
def test_a_step_that_does_not_communicate_gets_no_filler(setup):
    assert setup.run(seen_samples) == [list(range(rank, 7, setup.world)) * 2 for rank in range(setup.world)]


class CallsTorchDistributed(Evaluated):
    def validation_step(self, batch, batch_idx):
        dist.all_reduce(batch.clone())
        self.log("mean", batch.mean(), on_step=False, on_epoch=True)


def fit_metrics(setup, module, train, val):
    trainer = setup.trainer(num_sanity_val_steps=1)
    trainer.fit(module, train, val)
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


@setups(2, 3)
def test_a_step_with_its_own_collective_gets_a_filler(setup):
    assert setup.run(fit_metrics, CallsTorchDistributed(), numbers(7), numbers(7)) == [{"mean": 3}] * setup.world


class ReadsOnRankZero(LogsTheMean):
    def on_validation_epoch_end(self):
        if self.trainer.is_global_zero:
            self.log("double", 2 * self.trainer.callback_metrics["mean"])


@setups(2)
def test_one_rank_may_read_and_log_alone(setup):
    results = setup.run(fit_metrics, ReadsOnRankZero(), numbers(5), numbers(5))
    assert results[0] == results[1]
    assert results[0]["double"] == 4


class LogsEachStep(Evaluated):
    def validation_step(self, batch, batch_idx):
        self.log("value", batch.mean(), on_step=True, on_epoch=False)


def step_rows(setup):
    logger = Rows()
    setup.trainer(logger=logger).validate(LogsEachStep(), numbers(5), verbose=False)
    return logger.rows


@setups(2)
def test_a_row_of_an_evaluation_step_is_the_mean_of_its_round(setup):
    assert setup.run(step_rows)[0] == [{"step": step, "value": value} for step, value in enumerate([0.5, 2.5, 4])]


class Predicts(Evaluated):
    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return batch.long(), [f"sample {int(value)}" for value in batch]


def predict(setup):
    trainer = setup.trainer()
    return trainer.predict(Predicts(), numbers(7, 2)), trainer.predict(Predicts(), [numbers(1), numbers(4)])


@setups(1, 2, 3)
def test_predict_returns_each_sample_once_and_in_order(setup):
    for single, several in setup.run(predict):
        assert torch.cat([ids for ids, _ in single]).tolist() == list(range(7))
        assert [name for _, names in single for name in names] == [f"sample {index}" for index in range(7)]
        assert [[ids.item() for ids, _ in loader] for loader in several] == [[0], [0, 1, 2, 3]]


class Contrastive(L.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Linear(3, 3)

    def loss(self, local, everyone):
        return (local @ everyone.T).logsumexp(1).mean()

    def training_step(self, batch, batch_idx):
        local = self.net(batch)
        return self.loss(local, self.all_gather(local, sync_grads=True).reshape(-1, 3))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def contrast(setup, data):
    trainer = setup.trainer()
    trainer.fit(Contrastive(), DataLoader(data, batch_size=2))
    return weights(trainer)


@setups(2, 3)
def test_gradients_flow_through_all_gather_with_uneven_batches(setup):
    data = torch.randn(9, 3, generator=torch.Generator().manual_seed(0))
    reference = Contrastive()
    optimizer = reference.configure_optimizers()
    for batch in data.split(2 * setup.world):
        optimizer.zero_grad()
        reference.loss(reference.net(batch), reference.net(batch)).backward()
        optimizer.step()
    assert_close(setup.run(contrast, data)[0], dict(reference.state_dict()))


class GathersUnequalWidths(Evaluated):
    def validation_step(self, batch, batch_idx):
        self.all_gather(torch.ones(1, 1 + self.global_rank))


@setups(2)
def test_all_gather_of_unequal_widths_is_an_error(setup):
    with pytest.raises(RankFailure, match="Only the first dimension may differ"):
        setup.run(validate, GathersUnequalWidths(), numbers(2))


@setups(1)
def test_a_long_mean_does_not_lose_precision(setup):
    class Half(Evaluated):
        def validation_step(self, batch, batch_idx):
            self.log("mean", torch.tensor(1 + batch_idx % 2, dtype=torch.bfloat16))

    assert validate(setup, Half(), numbers(1000)) == [{"mean": 1.5}]


class SharesAName(Evaluated):
    def training_step(self, batch, batch_idx):
        self.log("loss", 10.0)
        return self.blocks(torch.ones(1)).sum()

    def validation_step(self, batch, batch_idx):
        self.log("loss", 1.0)


def best_of_a_shared_name(setup):
    stopper = L.callbacks.EarlyStopping("loss")
    setup.trainer(callbacks=[stopper], max_epochs=2).fit(SharesAName(), numbers(3), numbers(2))
    return stopper.best_score.item()


@setups(1, 2, strategies=["ddp"])
def test_an_older_training_step_does_not_replace_a_validation_score(setup):
    assert setup.run(best_of_a_shared_name) == [1] * setup.world


class HoldsAMetric(Evaluated):
    def __init__(self):
        from torchmetrics import MeanSquaredError

        super().__init__()
        self.error = MeanSquaredError()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.error.update(batch, torch.zeros_like(batch))
        self.log("error", self.error)


@setups(1)
def test_a_metric_object_can_be_fitted_with_after_validate(setup):
    module, trainer = HoldsAMetric(), setup.trainer()
    assert trainer.validate(module, numbers(2), verbose=False) == [{"error": 0.5}]
    trainer.fit(module, numbers(2), numbers(2))
    assert trainer.callback_metrics["error"] == 0.5


def validate_two_loaders(setup):
    with pytest.warns(match="one for each loader") if setup.world == 1 else nullcontext():
        return validate(setup, HoldsAMetric(), [numbers(1), numbers(3)])


@setups(1, 2, strategies=["ddp"])
def test_a_later_loader_does_not_change_an_earlier_loaders_metric_object(setup):
    assert setup.run(validate_two_loaders)[0] == [{"error/dataloader_idx_0": 0}, {"error/dataloader_idx_1": 1.25}]


class ComputesLate(Evaluated):
    """It calls torch.distributed, as a metric's `compute` does, first in a round in which a rank has no batch."""

    def validation_step(self, batch, batch_idx):
        if batch_idx == 1:
            dist.all_reduce(torch.ones(1))
            self.log("late", batch.mean())


def fit_and_validate_late(setup):
    trainer = setup.trainer()
    trainer.fit(ComputesLate(), numbers(setup.world + 1))
    return trainer.callback_metrics["late"].item(), validate(setup, ComputesLate(), numbers(setup.world + 1))


@setups(2, 3, strategies=["ddp"])
def test_a_first_call_of_torch_distributed_in_an_incomplete_round(setup):
    assert setup.run(fit_and_validate_late) == [(setup.world, [{"late": setup.world}])] * setup.world


class GathersOtherKinds(Evaluated):
    def on_validation_epoch_start(self):
        self.outputs = []

    def validation_step(self, batch, batch_idx):
        self.outputs.append(batch.numpy())

    def on_validation_epoch_end(self):
        self.log("sum", sum(part.sum() for part in self.all_gather(self.outputs)))


@setups(2, strategies=["ddp"])
def test_all_gather_of_a_list_of_arrays(setup):
    assert setup.run(validate, GathersOtherKinds(), numbers(4)) == [[{"sum": 6}]] * 2
    with pytest.raises(RankFailure, match=r"collections of \[2, 1\] values.*torch.cat"):
        setup.run(validate, GathersOtherKinds(), numbers(3))


class FailsOnce(Evaluated):
    def __init__(self):
        from torchmetrics import SumMetric

        super().__init__()
        self.trained, self.validated, self.fails = SumMetric(), SumMetric(), True
        self.blocks[0].eval()

    def training_step(self, batch, batch_idx):
        self.trained(batch)
        self.log("trained", self.trained, on_step=False, on_epoch=True)
        return self.blocks(torch.ones(1)).sum()

    def validation_step(self, batch, batch_idx):
        self.validated(batch)
        self.log("validated", self.validated)
        if self.fails and batch_idx == 2:
            self.fails = False
            raise OSError


@setups(1, strategies=[])
def test_a_failed_pass_leaves_neither_evaluation_mode_nor_metric_states_to_the_next_fit(setup):
    module, trainer = FailsOnce(), setup.trainer()
    with pytest.raises(OSError):
        setup.trainer().fit(module, numbers(4), numbers(5))
    assert [layer.training for layer in (module, *module.blocks)] == [True, False, True]
    trainer.fit(module, numbers(4), numbers(5))
    assert trainer.callback_metrics == {"trained": 0 + 1 + 2 + 3, "validated": 0 + 1 + 2 + 3 + 4}
