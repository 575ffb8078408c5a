import os

import pytest
import torch

# One thread, so that parallel tests and their ranks do not fight over the cores, and sums keep their order.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
