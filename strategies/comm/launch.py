"""Starting the other processes of a run, and ending all of them when one fails.

A script starts copies of itself and takes part as the first rank. A notebook has no script to start, so it forks a
worker for every rank and waits for their result.
"""

import atexit
import multiprocessing
import multiprocessing.connection
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fulmen.strategies.comm import command_line, failures, network, rendezvous, signals
from fulmen.strategies.comm.cluster import World, first_rank_of_node, read_number
from fulmen.strategies.comm.devices import Hardware
from fulmen.strategies.common.errors import ConfigurationError

_DIRECTORY_AT_IMPORT = os.getcwd()
#: After a failure, the time that the other processes get to report it and end by themselves.
_GRACE_SECONDS = 3.0
_POLL_SECONDS = 0.1
_VARIABLES_OF_FIRST_RANK = ("LOCAL_RANK", "WORLD_SIZE", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")
_started: list["_ScriptCopies"] = []
#: What torch raises in a forked process, if its parent has started CUDA or autograd's threads.
_UNUSABLE_FORK = ("Cannot re-initialize CUDA in forked subprocess", "autograd's threading in combination with fork")
_FORK_REMEDY = (
    "CUDA is already in use in this process, so it cannot fork workers. Restart the notebook, and until the Trainer "
    "runs keep tensors off the GPU and run no backward pass, not even that of trainer.plan. Or train from a script."
)

# Otherwise `torch.cuda.is_available()` starts the driver, and a process that is forked afterwards cannot use a GPU.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")


class WorkerError(RuntimeError):
    """A worker process failed. The message holds its traceback."""


# Copies of the script


def start_script_copies(hardware: Hardware) -> World:
    """Run this script again for each other device of the node. This process is the node's first rank."""
    folder = tempfile.mkdtemp(prefix="fulmen-")
    world = _first_world(hardware, folder)
    failures.keep_in(folder)
    parent = {"FULMEN_PARENT": str(os.getpid()), "FULMEN_FAILURES": folder}
    command = command_line.for_copy()
    children = {
        child_world.rank: subprocess.Popen(
            command,
            cwd=_start_directory(),
            env={**os.environ, **child_world.environment(), **parent},
            stdin=subprocess.DEVNULL,
        )
        for child_world in _worlds_of_node(world)[1:]
    }
    # RANK is left unset: a program that the script starts later must not take itself for a part of this run.
    variables = world.environment()
    os.environ.update({name: variables[name] for name in _VARIABLES_OF_FIRST_RANK})
    copies = _ScriptCopies(children, folder)
    threading.Thread(target=copies.watch, daemon=True).start()
    atexit.register(copies.wait)
    _started.append(copies)
    return world


def kill_script_copies() -> None:
    """For an exit that runs no clean-up. A suspended copy would never notice that its parent is gone."""
    for copies in _started:
        copies.kill()


def follow_parent() -> None:
    """If Fulmen started this process, end it when its parent is gone, however the parent died."""
    parent = os.environ.pop("FULMEN_PARENT", None)
    if folder := os.environ.pop("FULMEN_FAILURES", None):
        failures.keep_in(folder)

    if parent is not None:
        _exit_after(lambda: _wait_for_end_of(int(parent)))


def _wait_for_end_of(parent: int) -> None:
    if sys.platform == "win32":  # There the parent's id never changes, and in a venv it is that of a redirector.
        import psutil

        with suppress(psutil.NoSuchProcess):
            psutil.Process(parent).wait()
    else:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)


class _ScriptCopies:
    """The copies that this process started, by rank, and the folder of their rendezvous."""

    def __init__(self, children: dict[int, subprocess.Popen[bytes]], folder: str) -> None:
        self._children = children
        self._folder = folder
        self._codes_before_kill: dict[int, int | None] | None = None
        #: Held by the thread that ends the run, so that the cause is printed once, and before the process exits.
        self._ending = threading.Lock()

    def watch(self) -> None:
        """End the run as soon as one of them fails."""
        cause = None
        while cause is None:
            time.sleep(_POLL_SECONDS)
            codes = self._exit_codes()
            if any(codes.values()):
                cause = _describe_exit(codes)
            elif 0 in codes.values() and not rendezvous.has_joined():
                cause = "A copy of this script ended before it reached the Trainer. Every copy must take the same path."
        with self._ending:
            if self._codes_before_kill is None:  # or the cause has been printed, and must stay last
                print(f"{cause} Ending the run.", file=sys.stderr, flush=True)
        time.sleep(_GRACE_SECONDS)
        self._kill_and_repeat_cause(codes)
        os._exit(1)

    def wait(self) -> None:
        """At exit: let them finish, and fail if one of them does."""
        raised = hasattr(sys, "last_value")  # Then Python has shown the exception, and will exit with a failure.
        failed = raised or rendezvous.has_failed()
        rendezvous.leave()
        deadline = time.monotonic() + _GRACE_SECONDS
        codes = self._exit_codes()
        while None in codes.values() and not (failed and time.monotonic() > deadline):
            time.sleep(_POLL_SECONDS / 10)
            codes = self._exit_codes()
        if all(code == 0 for code in codes.values()):
            self.kill()
            return
        if not raised and not any(codes.values()):
            print("This rank gave up while others were still running.", file=sys.stderr, flush=True)
        self._kill_and_repeat_cause(codes)
        if not raised:
            os._exit(1)

    def _kill_and_repeat_cause(self, codes: dict[int, int | None]) -> None:
        """The ranks that lost the failed one have printed their errors below its own, where a reader looks first."""
        with self._ending:
            if self._codes_before_kill is not None:
                return
            cause = _describe_cause(codes, self._folder)
            self.kill()
            sys.stdout.flush()
            if cause is not None:
                print(f"\n{cause}", file=sys.stderr, flush=True)

    def kill(self) -> None:
        self._codes_before_kill = self._exit_codes()
        for child in self._children.values():
            child.kill()
            child.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _exit_codes(self) -> dict[int, int | None]:
        """None for a copy that is running. One that `kill` ended stays None: that is neither a cause nor a good end."""
        polled = {rank: child.poll() for rank, child in self._children.items()}
        codes = self._codes_before_kill or polled  # Polling comes first, since another thread may be killing them.
        return {rank: 0 if code and code == signals.agreed_exit_code else code for rank, code in codes.items()}


def _start_directory() -> str:
    """The script may have changed directory, and its command line is relative to where it began."""
    script = sys.modules["__main__"].__file__ or ""
    as_given = sys.argv[0]
    # Python made the script's path absolute by putting that directory in front of it.
    if as_given in sys.orig_argv and script.endswith(os.sep + as_given):
        return script.removesuffix(as_given)
    return _DIRECTORY_AT_IMPORT


# Forked or spawned workers


def run_in_workers(work: Callable[[], Any], hardware: Hardware, start_method: str, is_interruptible: bool) -> Any:
    """Call `work` in one new process per device, and return what the node's first rank returned.

    Work that `is_interruptible` looks at `signals.received` and ends by itself, so signals are passed on to it.
    """
    if start_method == "fork" and torch.cuda.is_initialized():
        raise ConfigurationError(_FORK_REMEDY)
    if start_method not in multiprocessing.get_all_start_methods():
        raise ConfigurationError(
            f"This platform cannot start processes by {start_method!r}. A notebook needs 'fork' for several devices, "
            "so use devices=1 there, or train from a script with strategy='ddp'."
        )
    context: Any = multiprocessing.get_context(start_method)
    # multiprocessing's pickler would put the weights in memory that all ranks share.
    job = work if start_method == "fork" else pickle.dumps(work)
    with tempfile.TemporaryDirectory(prefix="fulmen-") as folder:
        worlds = _worlds_of_node(_first_world(hardware, folder))
        workers = [
            context.Process(target=_worker_main, args=(job, world, Path(folder), is_interruptible)) for world in worlds
        ]
        try:
            for worker in workers:
                worker.start()
            # Any signal is passed on as SIGTERM. A notebook's interrupt reaches the workers too, and a second
            # interrupt would end them at once.
            with signals.listening(workers[0].terminate) if is_interruptible else nullcontext():
                _wait_until_done_or_failed(workers)
            codes = {world.rank: worker.exitcode for world, worker in zip(worlds, workers, strict=True)}
        finally:
            for worker in workers:
                if worker.is_alive():
                    worker.kill()
                    worker.join()
        if any(codes.values()):
            report = Path(folder, "error")
            cause = report.read_text("utf-8") if report.exists() else str(_describe_cause(codes, folder))
            if start_method == "fork" and any(words in cause for words in _UNUSABLE_FORK):
                raise ConfigurationError(_FORK_REMEDY) from WorkerError(cause)
            raise WorkerError(cause)
        with Path(folder, "result").open("rb") as file:
            return pickle.load(file)


def _wait_until_done_or_failed(workers: list[Any]) -> None:
    while running := [worker.sentinel for worker in workers if worker.exitcode is None]:
        if any(worker.exitcode for worker in workers):
            return
        multiprocessing.connection.wait(running)


def _worker_main(job: Any, world: World, folder: Path, is_interruptible: bool) -> None:
    os.environ.update(world.environment())
    failures.keep_in(folder)
    vars(sys).pop("last_value", None)  # The error of a notebook's earlier cell is no failure of this rank.
    if parent := multiprocessing.parent_process():
        _exit_after(parent.join)

    def run() -> None:
        try:
            work = pickle.loads(job) if isinstance(job, bytes) else job
            result = work()
            if world.local_rank == 0:
                with (folder / "result").open("wb") as file:
                    pickle.dump(result, file)
            rendezvous.leave()
        except BaseException:
            report = folder / f"error-{world.rank}"
            report.write_text(f"Rank {world.rank} failed:\n\n{traceback.format_exc()}", "utf-8")
            if not (folder / "error").exists():  # The first failure is the cause of the others.
                report.rename(folder / "error")
            sys.stdout.flush()
            os._exit(1)

    # OpenMP's thread pool does not survive a fork. It belongs to the forking thread, so a new thread gets its own.
    thread = threading.Thread(target=run)
    with signals.listening() if is_interruptible else nullcontext():
        thread.start()
        while thread.is_alive():  # Only this thread runs signal handlers, and only when it wakes.
            thread.join(_POLL_SECONDS)


# For both


def _exit_after(wait_for_parent: Callable[[], None]) -> None:
    def watch() -> None:
        wait_for_parent()
        try:
            print("The process that started this rank is gone. Ending the run.", file=sys.stderr, flush=True)
        finally:  # Printing may fail, if stderr has gone with the parent.
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _first_world(hardware: Hardware, folder: str) -> World:
    count = len(hardware.devices)
    if hardware.num_nodes > 1:
        return first_rank_of_node(count, hardware.num_nodes)
    # The ranks meet in a file. The address and the port are for a script that opens a store or a group of its own.
    address = os.environ.get("MASTER_ADDR") or World.address
    port = read_number("MASTER_PORT", default=0) or network.free_port()
    return World(size=count, local_size=count, address=address, port=port, store_path=os.path.join(folder, "store"))


def _worlds_of_node(first: World) -> list[World]:
    return [replace(first, rank=first.rank + index, local_rank=index) for index in range(first.local_size)]


def _describe_cause(codes: dict[int, int | None], folder: str) -> str | None:
    return failures.first_in(folder) or (_describe_exit(codes) if any(codes.values()) else None)


def _describe_exit(codes: dict[int, Any]) -> str:
    """A rank that was killed comes first: the others fail because they lose it."""
    rank, code = min(((rank, code) for rank, code in codes.items() if code), key=lambda item: item[1])
    return f"Rank {rank} was killed by signal {-code}." if code < 0 else f"Rank {rank} exited with code {code}."
