"""Backward passes that give a parameter several gradients, as reentrant checkpointing does, against a plain loop."""

import torch
from torch.utils.checkpoint import checkpoint

import fulmen as L
from support.matrix import assert_close, setups
from support.sharding import Net, compare, loader, run_checks


def recomputed(block, x):
    return checkpoint(block, x, use_reentrant=True)


class UsesEachBlockTwice(Net):
    def forward(self, x):
        x = self.stem(x)
        for block in [*self.blocks, *self.blocks]:
            x = recomputed(block, x)
        return self.head(x)


class UsesBlocksInsideAndOutside(Net):
    """The last block is never used, so weight decay must leave it alone."""

    def forward(self, x):
        first, second, _ = self.blocks
        return self.head(first(recomputed(second, recomputed(first, second(self.stem(x))))))


class RepeatsAfterAllOtherGradients(Net):
    def forward(self, x):
        x = recomputed(self.blocks, recomputed(self.blocks, x.clone().requires_grad_()))
        return self.head(recomputed(self.blocks, self.stem(x)))


class RepeatsLaterOnOneRank(Net):
    """From the second update on, for the first sample of an update, which is rank 0's."""

    def before_update(self, step, optimizer):
        self.repeats = step > 0 and (not self.is_fitted or self.global_rank == 0)

    def on_fit_start(self):
        self.is_fitted = True

    def build(self):
        self.is_fitted = False

    def forward(self, x):
        first, others = self.stem(x).tensor_split([1])
        if self.repeats:
            first = recomputed(self.blocks, first)
        return self.head(recomputed(self.blocks, torch.cat([first, others])))


class RepeatsLastOnOneRank(RepeatsLaterOnOneRank):
    def forward(self, x):
        if self.repeats:
            x = torch.cat([recomputed(self.blocks, x[:1].clone().requires_grad_()), x[1:]])
        return self.head(recomputed(self.blocks, self.stem(x)))


class RunsBackwardTwice(Net):
    def backward(self, loss):
        (loss / 4).backward(retain_graph=True)
        (loss * 3 / 4).backward()


class WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return None


class ReachesAWeightWithoutAGradient(Net):
    def forward(self, x):
        return self.blocks(self.stem(x)) @ WithoutGradient.apply(self.head.weight).T


def every_model_equals_a_plain_loop(setup):
    for cls in (
        UsesEachBlockTwice,
        UsesBlocksInsideAndOutside,
        RepeatsAfterAllOtherGradients,
        RepeatsLaterOnOneRank,
        RepeatsLastOnOneRank,
        RunsBackwardTwice,
        ReachesAWeightWithoutAGradient,
    ):
        compare(setup, cls)
    compare(setup, UsesEachBlockTwice, rounds=4, accumulate=2)


def ddp_options_change_nothing(setup):
    for options in ({"static_graph": True}, {"gradient_as_bucket_view": False}, {"bucket_cap_mb": 1e-4}):
        for cls in (UsesEachBlockTwice, RepeatsLastOnOneRank):
            compare(setup, cls, strategy=L.strategies.DDPStrategy(**options))


def a_resume_is_exact(setup):
    unbroken, resumed = UsesEachBlockTwice(), UsesEachBlockTwice()
    saving = L.callbacks.ModelCheckpoint("run", "{step}", save_top_k=-1, every_n_train_steps=1)
    setup.trainer(callbacks=[saving]).fit(unbroken, loader(setup))
    setup.trainer().fit(resumed, loader(setup), ckpt_path="run/step=1.ckpt")
    assert_close(resumed.state_dict(), unbroken.state_dict(), tolerance=0)


@setups(1, 2, 3, thorough=["zero1-2", "zero2-3", "fsdp-3"])
def test_repeated_gradients(setup):
    only_for_ddp = [ddp_options_change_nothing, a_resume_is_exact] if setup.strategy == "ddp" else []
    run_checks(setup, [every_model_equals_a_plain_loop, *only_for_ddp])
