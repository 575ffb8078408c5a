"""Under full sharding, a block's public methods may read or write its weights, whatever their names are."""

import torch
from torch import nn

from support.matrix import Setup
from support.sharding import Block, Net, compare

COMPUTING = ["similarity", "affinity", "finite_part", "preset_scores", "initial_state", "toInfinity"]
SETTING = ["init_weights", "weights_init", "reinitialize", "initialise_gate", "resetGate", "initweights"]


def project(self, x):
    return x * self.shifts.sum(0)


@torch.no_grad()
def halve(self):
    self.shifts.mul_(0.5)


ManyMethods = type("ManyMethods", (Block,), dict.fromkeys(COMPUTING, project) | dict.fromkeys(SETTING, halve))


class CallsMethods(Net):
    def build(self):
        self.blocks = nn.Sequential(ManyMethods(), ManyMethods(), ManyMethods())

    def forward(self, x):
        return super().forward(x + sum(getattr(self.blocks[1], name)(x) for name in COMPUTING))

    def before_update(self, step, optimizer):
        if step == 1:
            for name in SETTING:
                getattr(self.blocks[0], name)()


def test_methods_compute_with_weights_and_set_them():
    Setup("fsdp", 2).run(compare_methods)


def compare_methods(setup):
    compare(setup, CallsMethods)
