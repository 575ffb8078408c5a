"""What checksums add to a save and a load: Fulmen's time over that of plain torch or safetensors, which verify nothing.

The state is 48 weights of 2 MiB with Adam's two moments. The files are in the page cache, which is the worst case,
because no wait for the disk hides the checksums. Fulmen's side also includes all else that it does, such as renaming.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from common import target_note
from safetensors.torch import load_file, save_file

from fulmen.callbacks import load_activations
from fulmen.callbacks.rows.writer import Batch, PassWriter, begin_pass
from fulmen.checkpoints.io import load_checkpoint, open_checkpoint
from fulmen.checkpoints.saver import save_now
from fulmen.strategies.comm.group import Group

ROWS, WIDTH = 512, 1024
BATCHES_PER_CHUNK = 4


def make_state(layers):
    weights = {f"layers.{number}.weight": torch.randn(ROWS, WIDTH) for number in range(layers)}
    moments = {name: {"exp_avg": weight + 1, "exp_avg_sq": weight + 2} for name, weight in weights.items()}
    return {"state_dict": weights, "optimizer_states": [{"state": moments}]}


def remove(path):
    shutil.rmtree(path) if os.path.isdir(path) else Path(path).unlink(missing_ok=True)


def checkpoint_cases(state):
    """Each is a name, plain code and Fulmen's."""
    weights = state["state_dict"]

    def plain_save():
        with open("plain.ckpt", "wb") as file:
            torch.save(state, file)
            os.fsync(file.fileno())

    def take_weights(saved):
        for name, weight in weights.items():
            weight.copy_(saved["state_dict"][name])

    def resume(saved):
        """As in a run: the weights are copied into the module, and the optimizer gets copies of the moments."""
        take_weights(saved)
        return [value.clone() for entry in saved["optimizer_states"][0]["state"].values() for value in entry.values()]

    def plain_folder_load():
        moments = state["optimizer_states"][0]["state"]
        empty = {name: {key: torch.empty_like(value) for key, value in moments[name].items()} for name in moments}
        dcp.load({"state_dict": weights, "optimizer_states": [{"state": empty}]}, checkpoint_id="plain-folder.ckpt")
        return empty

    yield "Save a file", plain_save, lambda: save_now(state, "file.ckpt", False, Group()), ["plain.ckpt", "file.ckpt"]
    yield "Load a file whole", lambda: torch.load("plain.ckpt"), lambda: load_checkpoint("file.ckpt"), None
    yield (
        "Resume from a file",
        lambda: resume(torch.load("plain.ckpt", mmap=True)),
        lambda: resume(open_checkpoint("file.ckpt", True)),
        None,
    )
    yield (
        "Take a file's weights",
        lambda: take_weights(torch.load("plain.ckpt", mmap=True)),
        lambda: take_weights(open_checkpoint("file.ckpt", True, loads=["state_dict"])),
        None,
    )
    yield (
        "Save a folder",
        lambda: dcp.save(state, checkpoint_id="plain-folder.ckpt"),
        lambda: save_now(state, "folder.ckpt", True, Group()),
        ["plain-folder.ckpt", "folder.ckpt"],
    )
    yield "Resume from a folder", plain_folder_load, lambda: resume(open_checkpoint("folder.ckpt", True)), None


def capture_cases(tensors):
    chunks = [tensors[start : start + BATCHES_PER_CHUNK] for start in range(0, len(tensors), BATCHES_PER_CHUNK)]

    def write():
        facts = {"stage": "predict", "epoch": 0, "step": 0, "loaders": 1, "world_size": 1, "start": 0}
        folder = Path("capture", begin_pass(Path("capture"), **facts))
        writer = PassWriter(folder, 0, BATCHES_PER_CHUNK * tensors[0].nbytes)
        for place, tensor in enumerate(tensors):
            batch = Batch(0, place, 0)
            batch.put("x", tensor, tensor.dtype)
            writer.add(batch)
        writer.close(complete=True)

    def plain_write():
        os.mkdir("plain-capture")
        for number, chunk in enumerate(chunks):
            save_file({str(key): tensor.clone() for key, tensor in enumerate(chunk)}, f"plain-capture/{number}")

    def plain_read():
        return torch.cat(
            [rows for number in range(len(chunks)) for rows in load_file(f"plain-capture/{number}").values()]
        )

    yield "Write a capture", plain_write, write, ["plain-capture", "capture"]
    yield "Read a capture", plain_read, lambda: load_activations("capture")["x"][:], None


def seconds(work, output):
    if output:
        remove(output)
    start = time.perf_counter()
    result = work()
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is")
    state = make_state(options.layers)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, plain, checked, outputs in (
            *checkpoint_cases(state),
            *capture_cases([*state["state_dict"].values()]),
        ):
            sides = list(zip((plain, checked), outputs or (None, None), strict=True))
            times = [[seconds(*side) for side in sides] for _ in range(1 + options.repeats)][1:]
            before, after = (statistics.median(side) for side in zip(*times, strict=True))
            print(f"{name:22} {after / before:.2f}x ({1000 * after:.0f} ms for {1000 * before:.0f}){target_note(1.1)}")


if __name__ == "__main__":
    main()
