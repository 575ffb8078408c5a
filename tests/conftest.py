import contextlib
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
# With more ranks than cores, gloo's thread would wake, displace the thread whose lock it needs, and spin.
if hasattr(os, "SCHED_BATCH"):
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
# A shell's background job starts with Ctrl-C ignored, and would pass that on to every process of a test.
signal.signal(signal.SIGINT, signal.default_int_handler)

#: The two-process run of tests/compat, the packaging tests' build, and wandb's offline service.
SLOW_FIXTURES = {"ranks", "wheel", "offline"}


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def with_compiling_on():
    """A Fabric that offloads turns it off until `teardown`, which a test need not reach."""
    yield
    if "torch._dynamo" in sys.modules:
        torch.compiler.set_stance("default")


@pytest.fixture(autouse=True)
def without_a_process_group():
    """One lasts until exit, and would fail later tests that depend on which worker they get."""
    had_one = torch.distributed.is_initialized()
    yield
    assert had_one or not torch.distributed.is_initialized(), "Run a distributed strategy through run_ranks."


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    """The tests that share a slow fixture go to one xdist worker, so that it is set up once."""
    for item in items:
        for name in SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(name))


def pytest_collection():
    gc.disable()


def pytest_collection_finish():
    gc.freeze()  # or each full collection would look at all that has been imported
    gc.enable()


@pytest.fixture
def start():
    jobs = []

    def start(*arguments, **environment):
        jobs.append(Job(len(jobs), arguments, environment))
        return jobs[-1]

    yield start
    for job in jobs:
        job.end()
