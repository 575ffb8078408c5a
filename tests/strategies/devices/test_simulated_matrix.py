"""Every strategy on the simulated device: the plain loop's weights, no race between streams, and no needless wait."""

import pytest
import torch

from fulmen.strategies import FSDPStrategy, ShardedStrategy
from fulmen.strategies.engine import arriving_weights
from support.matrix import EVERY, SINGLE
from support.models.device import STEADY_STEPS, compare_with_plain_loop
from support.simulated_device import OnSimulatedDevice, ledger

SETUPS = [OnSimulatedDevice(name, 1 if name in SINGLE else 2) for name in EVERY]
#: How often a step waits where the optimizer runs on the host, which needs the gradients. Under fsdp_offload it waits
#: for the shards' gradients after each micro-batch, for the norm, and for the gradients of the whole weights.
OFFLOAD_WAITS = {"offload": 1, "disk": 1, "zero2_offload": 1, "fsdp_offload": 3}


def check(setup, precision, allowed_waits=0, **options):
    arriving_weights._SMALLEST_BYTES = 0  # or ZeRO would not let such small weights travel under the next step
    micro_batches = options.get("accumulate", 1)
    allowed_waits += OFFLOAD_WAITS.get(setup.strategy, 0) + (setup.strategy == "fsdp_offload") * (micro_batches - 1)
    before = {}

    def count(step):
        before.setdefault(step, (len(ledger.waits), len(ledger.copies)))

    compare_with_plain_loop(setup, precision, count, **options)
    for step in STEADY_STEPS:
        (first_wait, first_copy), (last_wait, last_copy) = before[step], before[step + 1]
        waits, copies = ledger.waits[first_wait:last_wait], ledger.copies[first_copy:last_copy]
        assert len(waits) <= allowed_waits, (precision, options, waits)
        # Any other kind also waits for what was queued later, and fails test_cuda.py on a GPU.
        assert all(wait.startswith("an event") for wait in waits), (precision, options, waits)
        assert sum(not is_pinned for _, is_pinned in copies) == micro_batches  # the batches themselves


def check_full_precision(setup):
    check(setup, "32-true")


def check_float16(setup):
    check(setup, "16-mixed", fused=True, follows_steps=False)


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_a_steady_step_has_no_race_and_no_wait(setup):
    setup.run(check_full_precision)


@pytest.mark.parametrize("setup", [setup for setup in SETUPS if setup.strategy in ("auto", "zero2")], ids=str)
def test_a_fused_optimizer_skips_an_overflow_without_a_wait(setup):
    setup.run(check_float16)


def check_other_precisions(setup):
    check(setup, "bf16-mixed", accumulate=2)
    check(setup, "16-mixed", allowed_waits=1)  # for an optimizer that cannot skip by itself
    check(setup, "16-mixed", fused=True, follows_steps=False, accumulate=2)
    check(setup, "bf16-true")
    if setup.strategy == "auto":
        check(setup, "16-mixed", allowed_waits=1, fused=True)  # for the scheduler and the average


@pytest.mark.thorough
@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_other_precisions(setup):
    setup.run(check_other_precisions)


def check_replicas(setup):
    is_offloaded = setup.strategy == "fsdp_offload"
    strategy = FSDPStrategy(device_mesh=(2, 2), sharding_strategy="SHARD_GRAD_OP", cpu_offload=is_offloaded)
    check(setup, "32-true", allowed_waits=3 * is_offloaded, strategy=strategy)  # for the replicas' sum of each block


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["fsdp", "fsdp_offload"])
def test_two_replicas_of_two_shards(name):
    OnSimulatedDevice(name, 4).run(check_replicas)


def check_rounded_reductions(setup):
    kind = FSDPStrategy if setup.strategy == "fsdp" else ShardedStrategy
    check(setup, "bf16-mixed", follows_steps=False, strategy=kind(reduce_dtype=torch.bfloat16))


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["zero2", "fsdp"])
def test_gradients_that_travel_in_16_bits(name):
    OnSimulatedDevice(name, 2).run(check_rounded_reductions)
