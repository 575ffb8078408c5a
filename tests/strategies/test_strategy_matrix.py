"""Every strategy against a plain loop over the same global batches."""

import itertools
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fulmen as L
from support.matrix import DISTRIBUTED, EVERY, TENSOR, Rows, Setup, assert_close, setups, weights

BATCH, EPOCHS = 4, 2


class Case(NamedTuple):
    samples: int
    accumulate: int
    clip: str | None
    schedule: str | None
    manual: bool


# 48 samples fill every round on 1, 2 and 3 ranks. 25 leave a batch of one sample, and ranks with no batch.
CASES = [
    Case(samples, accumulate, clip, schedule, manual)
    for samples, accumulate, manual in itertools.product([48, 25], [1, 2], [False, True])
    for clip, schedule in [(None, None), ("norm", "step"), ("value", "epoch")]
    if not (manual and accumulate > 1)
]
LIMITS = {"norm": 0.5, "value": 0.05}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 5)

    def forward(self, x):
        return x + self.layer(x).tanh()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), Block(), Block(), nn.Linear(5, 1))


def loader(samples, shuffle):
    generator = torch.Generator().manual_seed(samples)
    x = torch.randn(samples, 3, generator=generator)
    return DataLoader(TensorDataset(x, x.sum(1, keepdim=True).sin() * 3), batch_size=BATCH, shuffle=shuffle)


def optimizer_and_scheduler(net):
    # Unlike Adam, SGD shows a gradient that is off by a factor.
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.5, weight_decay=0.01)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


class Regression(L.Module):
    def __init__(self, case):
        super().__init__()
        self.case, self.net, self.automatic_optimization = case, network(), not case.manual

    def training_step(self, batch, batch_idx):
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_step=True, on_epoch=True)
        if not self.case.manual:
            return loss
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(loss)
        if self.case.clip:
            self.clip_gradients(optimizer, LIMITS[self.case.clip], self.case.clip)
        optimizer.step()
        if self.case.schedule == "step" or (self.case.schedule == "epoch" and self.trainer.is_last_batch):
            self.lr_schedulers().step()

    def validation_step(self, batch, batch_idx):
        self.log("val", nn.functional.mse_loss(self.net(batch[0]), batch[1]))

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0])

    def configure_optimizers(self):
        optimizer, scheduler = optimizer_and_scheduler(self.net)
        if self.case.schedule is None:
            return optimizer
        return [optimizer], [
            scheduler if self.case.manual else {"scheduler": scheduler, "interval": self.case.schedule}
        ]


def plain_loop(case, world):
    net = network()
    optimizer, scheduler = optimizer_and_scheduler(net)
    result = {"loss_step": [], "loss_epoch": [], "val": []}
    val_x, val_y = loader(13, False).dataset.tensors
    for _ in range(EPOCHS):
        batches, total = list(loader(case.samples, True)), 0.0
        for start in range(0, len(batches), world * case.accumulate):
            window = batches[start : start + world * case.accumulate]
            x, y = (torch.cat(parts) for parts in zip(*window, strict=True))
            errors = (net(x) - y).square()
            total += errors.sum().item()
            last_round = (len(window) - 1) // world * world  # a row shows the window's last round
            result["loss_step"].append(errors[last_round * BATCH :].mean().item())
            optimizer.zero_grad()
            errors.mean().backward()
            if case.clip:
                clip = nn.utils.clip_grad_norm_ if case.clip == "norm" else nn.utils.clip_grad_value_
                clip(net.parameters(), LIMITS[case.clip])
            optimizer.step()
            if case.schedule == "step":
                scheduler.step()
        if case.schedule == "epoch":
            scheduler.step()
        result["loss_epoch"].append(total / case.samples)
        result["val"].append(nn.functional.mse_loss(net(val_x), val_y).item())
    state = {f"net.{name}": value for name, value in net.state_dict().items()}
    return result, state, net(val_x).detach()


def train_all(setup, cases):
    outcomes = []
    for case in cases:
        module, logger = Regression(case), Rows()
        clipping = (
            {} if case.manual else {"gradient_clip_val": LIMITS.get(case.clip), "gradient_clip_algorithm": case.clip}
        )
        trainer = setup.trainer(
            max_epochs=EPOCHS,
            accumulate_grad_batches=case.accumulate,
            logger=logger,
            log_every_n_steps=1,
            num_sanity_val_steps=2,
            **clipping,
        )
        trainer.fit(module, loader(case.samples, True), loader(13, False))
        last = {name: trainer.callback_metrics[name].item() for name in ("loss_epoch", "val")}
        columns = {name: logger.column(name) for name in ("loss_step", "loss_epoch", "val")}
        predictions = torch.cat(trainer.predict(module, loader(13, False)))
        outcomes.append((columns, last, weights(trainer), predictions))
    return outcomes


@setups(
    1,
    2,
    3,
    strategies=EVERY + TENSOR,
    thorough=["zero1-2", "ddp-3", "zero2-3", "fsdp-2", "zero2_offload-3", "fsdp_offload-3"],
)
@pytest.mark.parametrize("manual", [False, True], ids=["automatic", "manual"])
def test_weights_metrics_and_predictions_equal_a_plain_loop(setup, manual):
    cases = [case for case in CASES if case.manual == manual]
    if setup.world == 3 or setup.strategy.endswith("_offload") or setup.strategy in TENSOR:  # slow: harder cases only
        clips = ["norm"] if setup.strategy.endswith("_offload") else ["norm", "value"]
        cases = [case for case in cases if case.samples == 25 and case.clip in clips]
    by_rank = setup.run(train_all, cases)
    for index, case in enumerate(cases):
        curves, state, predictions = plain_loop(case, setup.world)
        try:
            assert_close(by_rank[0][index][0], curves)
            for outcomes in by_rank:
                last = {"loss_epoch": curves["loss_epoch"][-1], "val": curves["val"][-1]}
                assert_close(outcomes[index][1:], (last, state, predictions))
        except AssertionError as error:
            raise AssertionError(f"{case}: {error}") from None


def use_collectives(setup):
    class Asks(L.Callback):
        def on_train_start(self, trainer, _):
            strategy, rank = trainer.strategy, trainer.strategy.local_rank
            answers.extend([strategy.reduce(float(rank)).item(), strategy.all_gather(torch.tensor(rank)).tolist()])
            answers.extend(strategy.reduce_boolean_decision(rank == 1, all=every) for every in (True, False))

    answers = []
    setup.trainer(callbacks=[Asks()]).fit(Regression(CASES[0]), loader(8, False))
    return answers


def test_lightnings_collectives_on_the_strategy():
    assert Setup("ddp", 2).run(use_collectives) == [[0.5, [0, 1], False, True]] * 2


def check_all(setup, cases):
    reports = []
    for case in cases:
        clipping = {"gradient_clip_val": LIMITS.get(case.clip), "gradient_clip_algorithm": case.clip}
        options = {} if case.manual else clipping
        trainer = setup.trainer(max_epochs=EPOCHS, accumulate_grad_batches=case.accumulate, **options)
        reports.append(trainer.check(Regression(case), loader(case.samples, True), loader(13, False), verbose=False))
    return reports


@pytest.mark.thorough
@pytest.mark.parametrize(
    "setup", [*map(Setup, ["auto", "disk", "tensor"], [1] * 3), *map(Setup, DISTRIBUTED, [2, 2, 2, 3])], ids=str
)
def test_check_finds_nothing(setup):
    cases = (
        CASES if setup.strategy == "auto" else [case for case in CASES if case.samples == 25 and case.clip == "norm"]
    )
    for case, report in zip(cases, setup.run(check_all, cases)[0], strict=True):
        assert not report.findings and not report.not_checked, f"{case}: {report}"
