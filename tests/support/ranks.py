"""Runs a function on several real processes, as an outside launcher would: on loopback, and with a hard timeout."""

import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback
from pathlib import Path

# Otherwise an import that asks whether there is a GPU would keep all of the forkserver's children from using one.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
# A forkserver that has imported torch starts a rank in a tenth of a second.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "torch",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.checkpoint",
        "torchmetrics",
        "torch.utils.tensorboard",
        "fulmen",
        "pytest",
    ]
)


class RankFailure(AssertionError):
    """A rank raised, crashed or ran out of time."""


def run_ranks(world_size, function, *args, timeout=120):
    """What `function(*args)` returned on each rank."""
    with tempfile.TemporaryDirectory() as folder:
        job = pickle.dumps((function, args))
        ranks = [
            _context.Process(target=_run, args=(job, rank, world_size, Path(folder), os.getcwd()))
            for rank in range(world_size)
        ]
        deadline = time.monotonic() + timeout
        try:
            for process in ranks:
                process.start()
            while running := [process.sentinel for process in ranks if process.exitcode is None]:
                if any(process.exitcode for process in ranks):
                    break
                if not multiprocessing.connection.wait(running, max(0, deadline - time.monotonic())):
                    raise RankFailure(f"The ranks did not finish within {timeout} s.")
            codes = [process.exitcode for process in ranks]
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
                    process.join()
        if any(codes):
            reports = sorted(Path(folder).glob("error-*"), key=lambda path: path.stat().st_mtime_ns)
            raise RankFailure(f"Exit codes {codes}\n" + "\n".join(path.read_text() for path in reports))
        return [pickle.loads(Path(folder, f"result-{rank}").read_bytes()) for rank in range(world_size)]


def _run(job, rank, world_size, folder, directory):
    from fulmen.strategies.comm import rendezvous

    gc.freeze()  # a collection would copy every page that the rank shares with the forkserver
    os.chdir(directory)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ["FULMEN_STORE"] = str(folder / "store")
    try:
        function, args = pickle.loads(job)
        (folder / f"result-{rank}").write_bytes(pickle.dumps(function(*args)))
        rendezvous.leave()
    except BaseException:
        (folder / f"error-{rank}").write_text(f"Rank {rank}:\n{traceback.format_exc()}")
        os._exit(1)
