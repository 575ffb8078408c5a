"""Full sharding hands the holes of glibc's heap back to the system, unless it is told not to."""

import os
import platform

import pytest
import torch
from torch import nn

from support.matrix import Setup
from support.proc import resident_mib
from support.sharding import Net, loader

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")


class Wide(nn.Module):
    """It has 12 MiB, so three gathers bring a trim."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(2**20, 3), requires_grad=False)

    def forward(self, x):
        return x + self.table[0]


class MakesHoles(Net):
    def build(self):
        self.blocks, self.kept, self.returned = nn.Sequential(Wide(), Wide(), Wide()), [], []

    def make_holes(self):
        """Nearly 200 MiB, between blocks that stay."""
        self.kept += [torch.ones(2**14) for _ in range(3200)][::32]
        self.before = resident_mib()

    def on_train_batch_start(self, batch, batch_idx):
        self.make_holes()

    def training_step(self, batch, batch_idx):
        self.returned.append(self.before - resident_mib())
        self.make_holes()
        loss = self.loss(batch)
        self.returned.append(self.before - resident_mib())
        return loss


def returned_with_and_without(setup):
    results = []
    for switch in ("1", "0"):
        os.environ["FULMEN_MALLOC"] = switch
        setup.trainer().fit(module := MakesHoles(), loader(setup, 1))
        results.append(module.returned)
    return results


def test_the_heap_is_trimmed_before_a_step_and_between_gathers():
    for trimmed, left_alone in Setup("fsdp", 2).run(returned_with_and_without):
        assert len(trimmed) == 2 and min(trimmed) > 100
        assert max(left_alone) < 50
