"""For tests on real GPUs. benchmarks/gpu_check.py runs every test that has one of these marks."""

import pytest
import torch

from support.matrix import Setup

GPUS = torch.cuda.device_count()
needs_cuda = pytest.mark.skipif(GPUS < 1, reason="needs a CUDA device")
needs_two_gpus = pytest.mark.skipif(GPUS < 2, reason="needs two CUDA devices")


class OnGPUs(Setup):
    def trainer(self, **options):
        return super().trainer(accelerator="cuda", **options)
