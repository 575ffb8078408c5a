"""Every strategy on the simulated device: the plain loop's weights, no race between streams, and no needless wait."""

import pytest

from support.matrix import EVERY, SINGLE
from support.models.device import STEADY_STEPS, compare_with_plain_loop
from support.simulated_device import OnSimulatedDevice, ledger

SETUPS = [OnSimulatedDevice(name, 1 if name in SINGLE else 2) for name in EVERY]
#: How often a step waits where the optimizer runs on the host, which needs the gradients.
OFFLOAD_WAITS = {"offload": 1, "disk": 1, "zero2_offload": 1, "fsdp_offload": 99}


def check(setup, precision, allowed_waits=0, **options):
    before = {}

    def count(step):
        before.setdefault(step, (len(ledger.waits), len(ledger.copies)))

    compare_with_plain_loop(setup, precision, count, **options)
    for step in STEADY_STEPS:
        (first_wait, first_copy), (last_wait, last_copy) = before[step], before[step + 1]
        waits, copies = ledger.waits[first_wait:last_wait], ledger.copies[first_copy:last_copy]
        assert len(waits) <= allowed_waits + OFFLOAD_WAITS.get(setup.strategy, 0), (precision, options, waits)
        if setup.strategy == "fsdp_offload":
            continue
        # Any other kind also waits for what was queued later, and fails test_cuda.py on a GPU.
        assert all(wait.startswith("an event") for wait in waits), (precision, options, waits)
        assert sum(not is_pinned for _, is_pinned in copies) == options.get("accumulate", 1)  # the batches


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
