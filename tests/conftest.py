import gc
import os
import signal
import sys

import pytest
import torch

from support.jobs import Job

pytest.register_assert_rewrite("support.models")

# One thread, so that parallel tests and their ranks do not fight over the cores, and sums keep their order.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
# A shell's background job starts with Ctrl-C ignored, and would pass that on to every process of a test.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def with_compiling_on():
    """A Fabric that offloads turns it off until `teardown`, which a test need not reach."""
    yield
    if "torch._dynamo" in sys.modules:
        torch.compiler.set_stance("default")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would look at all that has been imported


@pytest.fixture
def start():
    jobs = []

    def start(*arguments, **environment):
        jobs.append(Job(len(jobs), arguments, environment))
        return jobs[-1]

    yield start
    for job in jobs:
        job.end()
