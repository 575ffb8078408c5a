"""A non-finite loss or gradient names its samples, rank and layer, and leaves a file that reproduces it."""

import re
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, default_collate

import fulmen as L
from fulmen.optim import recent
from support.matrix import EVERY, TENSOR, setups
from support.models.faults import Regressor, Square, samples, shuffled
from support.simulated_device import OnSimulatedDevice

OVERFLOW = "The first layer whose output is not finite is 'blocks.1.1' (Square): inf."
NO_GRADIENT = "The first gradient that is not arises in 'blocks.0.1' (Length), at SqrtBackward0."
one_device = setups(1, strategies=[])


def failure(setup, module, loader, **options):
    with pytest.raises(FloatingPointError) as caught:
        setup.trainer(**options).fit(module, loader)
    return str(caught.value)


def reproduce(message, model):
    with pytest.raises(FloatingPointError) as caught:
        exec(message.splitlines()[-1].strip(), {"model": model})
    return str(caught.value)


def late_sample(world):
    """One that the last rank gets in its fifth step, which is a steady one."""
    return list(shuffled(range(60)))[5 * world - 1][3].item()


def both_faults(setup):
    spoiled = [late_sample(setup.world)]
    messages = [failure(setup, Regressor(0.1), shuffled(samples(spoiled)), default_root_dir="loss")]
    messages.append(failure(setup, Regressor(0.1), shuffled(samples(spoiled, 0)), default_root_dir="gradient"))
    messages.append(failure(setup, Regressor(is_manual=True), shuffled(samples(spoiled)), default_root_dir="manual"))
    return messages


@setups(
    1, 2, strategies=[*EVERY, *TENSOR], thorough=["ddp-2", "zero1-2", "tensor-1", "zero2_offload-2", "fsdp_offload-2"]
)
def test_one_sample_among_sixty_is_named_with_its_rank_and_layer(setup):
    messages, *others = setup.run(both_faults)
    assert others == [messages] * (setup.world - 1)
    rank = setup.processes - setup.processes // setup.world
    place = f"batch 4 of epoch 0 (step 5) on rank {rank}: sample {late_sample(setup.world)} of the data set."
    for message, layer in zip(messages, (OVERFLOW, NO_GRADIENT, OVERFLOW), strict=True):
        assert place in message
        assert layer in message
        assert ("stand-ins" in message) == (layer == NO_GRADIENT)
        assert layer in reproduce(message, Regressor())


def with_a_filler_and_a_gather(setup):
    class Gathers(Regressor):
        def loss(self, batch):
            return super().loss(batch) + self.all_gather(self.blocks[1](batch[0]), sync_grads=True).mean()

    class FailsAlone(Regressor):
        seen = set()

        def loss(self, batch):
            if self.global_rank == 1 and self.global_step in self.seen:
                raise KeyError("again")
            self.seen.add(self.global_step)
            return super().loss(batch)

    return (
        failure(setup, Gathers(), DataLoader(samples([50]), 12)),
        failure(setup, Gathers(), DataLoader(samples([13]), 12)),
        failure(setup, FailsAlone(), DataLoader(samples([13]), 12)),
    )


@setups(2, strategies=["ddp", "fsdp"], thorough=["ddp-2"])
def test_ranks_that_communicate_lack_a_batch_or_fail_alone_do_not_hang(setup):
    for with_filler, with_gather, alone in setup.run(with_a_filler_and_a_gather):
        assert "on rank 0: sample 50 of" in with_filler
        assert re.findall(r"on rank \d: sample \d+", with_gather) == ["on rank 1: sample 13"]
        assert alone.startswith("The loss of step 1 is not finite on rank 1")
        assert "KeyError: 'again'" in alone
        assert "on rank 1 has samples 12, 13, 14," in alone


@one_device
def test_several_samples_in_the_batches_of_one_update_are_all_named(setup):
    message = failure(setup, Regressor(), DataLoader(samples([21, 27, 35]), 10), accumulate_grad_batches=2)
    assert "batch 2 of epoch 0 (step 2) on rank 0: samples 21, 27 of" in message
    assert "batch 3 of epoch 0 (step 2) on rank 0: sample 35 of" in message


@one_device
def test_a_stream_has_its_row_named(setup):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(samples([23], 0))

    message = failure(setup, Regressor(), DataLoader(Stream(), 10))
    assert "batch 2 of epoch 0 (step 3) on rank 0: row 3 of the batch" in message
    assert NO_GRADIENT in message


@one_device
def test_a_mask_does_not_mislead_and_batchnorm_does_not_spread_the_blame(setup):
    class Mask(nn.Module):
        def forward(self, values):
            return values.masked_fill(torch.arange(4) == 0, -torch.inf)

    class Masked(Regressor):
        def __init__(self):
            super().__init__()
            self.mask, self.norm = Mask(), nn.BatchNorm1d(8)

        def loss(self, batch):
            return self.mask(batch[0]).softmax(1).mean() + self.norm(self.blocks[1](batch[0])).square().mean()

    module = Masked()
    message = failure(setup, module, DataLoader(samples([17]), 10))
    assert "sample 17 of" in message
    assert OVERFLOW in message
    assert module.norm.num_batches_tracked == 2
    assert all(weight.isfinite().all() for weight in module.parameters())
    assert OVERFLOW in reproduce(message, Masked())


@one_device
def test_a_fault_from_a_random_draw_is_met_again_and_blamed_on_no_sample(setup):
    class Draws(Regressor):
        def loss(self, batch):
            return super().loss(batch) / torch.randint(30, ()).sign()

    message = failure(setup, Draws(), DataLoader(samples(), 4), max_epochs=50)
    assert "Every part of it that was tried fails" in message
    assert "arises in the code of training_step, after 'head' (Linear)" in reproduce(message, Draws())


@one_device
def test_a_sample_whose_finite_gradient_makes_the_next_batch_overflow_is_named(setup):
    message = failure(setup, Regressor(), DataLoader(samples([17], 1e5), 10))
    assert message.startswith("The loss of step 3 is not finite")
    assert "a gradient above 1e+06 in batch 1 of epoch 0 (step 2) on rank 0, from sample 17 of" in message


Ragged = namedtuple("Ragged", "rows targets")


@one_device
def test_a_batch_of_the_users_own_class_is_narrowed_by_its_collate_function_and_kept(setup):
    class TakesRagged(Regressor):
        def loss(self, batch):
            return super().loss((torch.stack(batch.rows), torch.stack(batch.targets)))

    loader = DataLoader(samples([8], torch.nan), 6, collate_fn=lambda pairs: Ragged(*zip(*pairs, strict=True)))
    message = failure(setup, TakesRagged(), loader)
    assert "sample 8 of the data set.\nThe batch itself holds NaN." in message
    content = torch.load("nonfinite-step=2.pt", weights_only=True)
    assert (content["indices"], content["faulty_rows"]) == ([6, 7, 8, 9, 10, 11], [2])
    assert "'blocks.0.0' (Linear): NaN, and its input is not finite either" in reproduce(message, TakesRagged())
    with pytest.raises(ValueError, match="weights_only=False"):
        L.replay_batch(TakesRagged(), "nonfinite-step=2.pt")


@one_device
def test_a_mended_model_passes_the_replay_and_a_full_disk_hides_nothing(setup, tmp_path):
    failure(setup, Regressor(), DataLoader(samples([0]), 6))
    mended = Regressor()
    mended.blocks[1][1] = nn.Tanh()
    assert L.replay_batch(mended, "nonfinite-step=1.pt") is None
    (tmp_path / "file").touch()
    message = failure(setup, Regressor(), DataLoader(samples([0]), 6), default_root_dir=tmp_path / "file")
    assert OVERFLOW in message
    assert "could not be saved" in message


@setups(1)
def test_large_spoiled_weights_get_stand_ins_and_stay_as_they_were(setup):
    module = Regressor()
    module.blocks[0][0] = nn.Sequential(nn.Linear(4, 300, bias=False), nn.Linear(300, 8, bias=False))
    message = failure(setup, module, DataLoader(samples([31], 0), 10))
    assert "sample 31 of" in message
    assert NO_GRADIENT in message
    assert module.blocks[0][0][1].weight.isnan().all()


@pytest.mark.thorough
@one_device
def test_compiled_and_recomputed_layers_are_named(setup):
    module = Regressor()
    module.blocks[1] = torch.compile(module.blocks[1], backend="aot_eager")
    assert OVERFLOW in failure(setup, module, DataLoader(samples([17]), 10))
    assert OVERFLOW in failure(setup, torch.compile(Regressor(), backend="aot_eager"), DataLoader(samples([17]), 10))
    strategy = L.strategies.Strategy(activation_checkpointing_policy={nn.Sequential, Square})
    assert NO_GRADIENT in failure(setup, Regressor(), DataLoader(samples([17], 0), 10), strategy=strategy)


def found_late(setup):
    recent._MOST_BYTES = 0  # The batches must be loaded again.
    loaders = (shuffled(samples([late_sample(setup.world)], value)) for value in (1e30, 0))
    return [failure(setup, Regressor(), loader) for loader in loaders]


@pytest.mark.parametrize(
    "setup",
    [
        OnSimulatedDevice("auto", 1),
        pytest.param(OnSimulatedDevice("offload", 1), marks=pytest.mark.thorough),
        pytest.param(OnSimulatedDevice("fsdp", 2), marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_on_an_accelerator_the_fault_is_found_at_the_end_of_the_epoch(setup):
    for message, layer in zip(setup.run(found_late)[0], (OVERFLOW, NO_GRADIENT), strict=True):
        assert f"(step 5) on rank {setup.world - 1}: sample {late_sample(setup.world)} of" in message
        assert layer in message
        assert "stand-ins" in message


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@one_device
def test_on_a_gpu(setup):
    message = failure(setup, Regressor(0.1), shuffled(samples([17])), accelerator="cuda")
    assert "sample 17 of" in message
    assert OVERFLOW in reproduce(message, Regressor(0.1))


def reversing(pairs):
    return default_collate(pairs[::-1])


def as_dict(pairs):
    return dict(zip("xy", default_collate(pairs), strict=True))


class Pops(Regressor):
    def on_train_epoch_start(self):
        self.key = "y"

    def loss(self, batch):
        return super().loss((batch["x"], batch.pop(self.key)))


class TakesLogarithms(Regressor):
    def loss(self, batch):
        batch[1].log_()  # A second time, the negative results would fail.
        return super().loss(batch)


def changed_batches(setup):
    positive = samples([17])
    positive.tensors[1].abs_()
    return [
        failure(setup, Regressor(), DataLoader(samples([17]), 10, collate_fn=reversing)),
        failure(setup, TakesLogarithms(), DataLoader(positive, 10)),
        failure(setup, Pops(), DataLoader(samples([17]), 10, collate_fn=as_dict)),
    ]


@setups(1, 2, strategies=["fsdp"], thorough=["fsdp-2"])
def test_the_sample_is_named_if_the_batch_is_reordered_or_the_step_changes_it(setup):
    for message in setup.run(changed_batches)[0]:
        assert f": sample 17 of the data set.\n{OVERFLOW}\nThe batch and the weights are saved" in message
    assert OVERFLOW in reproduce(message, Pops())
