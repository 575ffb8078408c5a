"""An accelerator for machines that have none. It computes real values, refuses mixed devices and keeps accounts.

Its tensors are ordinary ones, whose memory is really the host's. Everything runs at once, but the `ledger` notes what
would go wrong on a GPU: each time that the host waits, and each use of memory that is not ordered after another
stream's use of it. Collectives run over real gloo, and are ordered as NCCL's are.

Registering a backend cannot be undone, and an exception in its backward pass aborts the process. So a test hands a
function to `on_simulated_device` or to `OnSimulatedDevice.run`, which call it in processes of their own.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from fulmen.strategies.comm.devices import Hardware
from support.matrix import Setup
from support.ranks import run_ranks
from support.simulated_device import collectives, kernels, streams
from support.simulated_device.kernels import NAME
from support.simulated_device.streams import ledger

__all__ = ["NAME", "OnSimulatedDevice", "ledger", "on_simulated_device"]


def on_simulated_device(function, *args):
    """What `function(device, *args)` returns, in a new process that has the device. A race is an error."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_call_with_device, function, args).result()


class OnSimulatedDevice(Setup):
    """A row of the strategy matrix in which every rank has the device."""

    def trainer(self, **options):
        trainer = super().trainer(**options)
        trainer.strategy.configure(Hardware((register(),) * self.world), trainer.strategy.precision)
        return trainer

    def run(self, function, *args):
        return run_ranks(self.world, _call, function, (self, *args))


def _call_with_device(function, args):
    return _call(function, (register(), *args))


def _call(function, args):
    register()
    with kernels.WatchHost():
        result = function(*args)
    assert not ledger.races, "\n".join(ledger.races)
    return result


@cache
def register():
    """Add the backend to this process, and return its device."""
    _setup_privateuseone_for_python_backend(NAME, streams.DeviceModule())
    kernels.register()
    collectives.register()
    return torch.device(NAME, 0)
