"""The strategy's timeout under Fabric: when it applies, and what it leaves alone."""

import os
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest

import fulmen as L
from support.models.fabric import Net, adam, samples
from support.ranks import RankFailure, run_ranks


def impatient_fabric(devices):
    strategy = L.strategies.DDPStrategy(timeout=timedelta(seconds=2))
    return L.Fabric(accelerator="cpu", devices=devices, strategy=strategy)


def set_up(fabric):
    model = Net()
    return fabric.setup(model, adam(model))[0]


def stuck_after_a_second_setup():
    os.dup2(os.open(f"stderr-{os.environ['RANK']}", os.O_WRONLY | os.O_CREAT), 2)
    fabric = impatient_fabric(2)
    set_up(fabric)
    fabric.teardown()
    model = set_up(fabric)
    if fabric.global_rank == 1:
        time.sleep(30)
    fabric.backward(model(samples(2)[0]).sum())


def test_a_setup_after_teardown_runs_under_the_watchdog_again():
    with pytest.raises(RankFailure, match="Exit codes"):
        run_ranks(2, stuck_after_a_second_setup)
    report = Path("stderr-0").read_text()
    assert "Rank 1 is stuck here" in report
    assert "time.sleep(30)" in report


def watchdogs_around_slow_work():
    def count():
        return [thread.name for thread in threading.enumerate()].count("fulmen-watchdog")

    fabric = impatient_fabric(1)
    set_up(fabric)
    set_up(fabric)
    time.sleep(3)
    while_set_up = count()
    fabric.teardown()
    return while_set_up, count()


def test_one_watchdog_runs_until_teardown_and_lets_the_script_take_its_time():
    assert run_ranks(1, watchdogs_around_slow_work) == [(1, 0)]
