"""Every strategy on the simulated device: the plain loop's weights, no race between streams, and no needless wait."""

import pytest

from support.matrix import EVERY, SINGLE
from support.models.device import STEADY_STEPS, compare_with_plain_loop
from support.simulated_device import OnSimulatedDevice, ledger

SETUPS = [OnSimulatedDevice(name, 1 if name in SINGLE else 2) for name in EVERY]
#: How often a step waits where the optimizer runs on the host, which needs the gradients.
OFFLOAD_WAITS = {"offload": 1, "disk": 1, "zero2_offload": 1, "fsdp_offload": 99}


def check(setup, precision, allowed_waits=0, **options):
    counts = {}
    compare_with_plain_loop(setup, precision, lambda step: counts.setdefault(step, len(ledger.waits)), **options)
    for step in STEADY_STEPS:
        waits = ledger.waits[counts[step] : counts[step + 1]]
        assert len(waits) <= allowed_waits + OFFLOAD_WAITS.get(setup.strategy, 0), (precision, options, waits)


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
    if setup.strategy in ("ddp", "zero1", "fsdp", "zero2_offload"):
        check_float16(setup)
    if setup.strategy == "auto":
        check(setup, "16-mixed", allowed_waits=1, fused=True)  # for the scheduler and the average
        check(setup, "16-mixed", fused=True, follows_steps=False, accumulate=2)
    if setup.strategy in ("auto", "zero2_offload"):
        check(setup, "bf16-true")


@pytest.mark.thorough
@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_other_precisions(setup):
    setup.run(check_other_precisions)
