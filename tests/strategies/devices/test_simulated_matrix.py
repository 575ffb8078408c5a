"""Every strategy on the simulated device: the plain loop's weights, no race between streams, and no needless wait."""

import pytest

from support.matrix import EVERY, SINGLE
from support.models.device import STEADY_STEPS, compare_with_plain_loop
from support.simulated_device import OnSimulatedDevice, ledger

SETUPS = [OnSimulatedDevice(name, 1 if name in SINGLE else 2) for name in EVERY]
#: How often a step waits for the device where the optimizer runs on the host.
OFFLOAD_WAITS = {"offload": 99, "disk": 99, "zero2_offload": 99, "fsdp_offload": 99}


def check(setup, precision, allowed_waits=0, **options):
    counts = {}
    compare_with_plain_loop(setup, precision, lambda step: counts.setdefault(step, len(ledger.waits)), **options)
    for step in STEADY_STEPS:
        waits = ledger.waits[counts[step] : counts[step + 1]]
        assert len(waits) <= allowed_waits + OFFLOAD_WAITS.get(setup.strategy, 0), (precision, options, waits)


def check_common_precisions(setup):
    check(setup, "32-true")


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_a_steady_step_has_no_race_and_no_wait(setup):
    setup.run(check_common_precisions)


def check_other_precisions(setup):
    check(setup, "bf16-mixed", accumulate=2)


@pytest.mark.thorough
@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_nor_has_it_in_other_precisions(setup):
    setup.run(check_other_precisions)
