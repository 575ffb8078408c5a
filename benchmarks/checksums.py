"""What checksums add to a save and a load, as the time with them over the time without.

The state is 32 weights of 2 MiB with Adam's two moments. The files are in the page cache, which is the worst case,
because no wait for the disk hides the checksums. Where the baseline is plain torch, the ratio also includes all else
that Fulmen does. The other baselines are the same call on a copy of the files that has no checksums.
"""

import argparse
import io
import json
import logging
import os
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from common import QUIET, target_note
from torch import nn

import fulmen as L
from fulmen.callbacks import SaveLogits, load_activations
from fulmen.checkpoints.io import open_checkpoint
from fulmen.checkpoints.saver import save_now
from fulmen.strategies.comm.group import Group

ROWS, WIDTH = 512, 1024
DATA = [torch.ones(1, WIDTH)]


class Case(NamedTuple):
    name: str
    without_checksums: Callable
    with_checksums: Callable
    #: What each of the two writes. It is deleted before the clock starts.
    outputs: tuple = (None, None)
    target: float | None = 1.1


class Model(L.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, ROWS, bias=False) for _ in range(layers))

    def training_step(self, batch, batch_idx):
        return sum(layer(batch).sum() for layer in self.layers)

    def validation_step(self, batch, batch_idx):
        """It does nothing, so that only the load is timed."""

    def predict_step(self, batch, batch_idx):
        return self.layers[batch_idx].weight

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def trainer(**options):
    return L.Trainer(accelerator="cpu", devices=1, max_steps=1, limit_val_batches=1, **QUIET, **options)


def checkpoint_cases(model):
    first = trainer()
    first.fit(model, DATA)
    first.save_checkpoint("run.ckpt")
    saved = L.load_checkpoint("run.ckpt")
    torch.serialization.set_crc32_options(False)
    torch.save(torch.load("run.ckpt", mmap=True), "unchecked.ckpt")
    torch.serialization.set_crc32_options(True)
    state = {"state_dict": saved["state_dict"], "optimizer_states": [saved["optimizer_states"][0]["state"]]}

    def plain_save():
        with open("plain.ckpt", "wb") as file:
            torch.save(state, file)
            os.fsync(file.fileno())

    def resume(path):
        trainer().fit(model, DATA, ckpt_path=path)

    def validate(path):
        trainer().validate(model, DATA, path, verbose=False)

    def validate_on_disk(path):
        strategy = L.strategies.OffloadStrategy(".")
        with torch.device("meta"):
            empty = Model(len(model.layers))
        trainer(strategy=strategy).validate(empty, DATA, path, verbose=False)

    def plain_folder_load():
        """The steps of `folder_load`, with torch alone."""
        copies = []
        for index, place in dcp.FileSystemReader("folder.ckpt").read_metadata().storage_data.items():
            with open(Path("folder.ckpt", place.relative_path), "rb") as file:
                file.seek(place.offset)
                chunk = torch.load(io.BytesIO(file.read(place.length)))
            weight = state["state_dict"].get(index.fqn.removeprefix("state_dict."))
            copies.append(chunk.clone() if weight is None else weight.copy_(chunk))
        return copies

    def folder_load():
        """As in a resume, the weights are copied into the module, and the optimizer gets copies of the moments."""
        found = open_checkpoint("folder.ckpt", True)
        for name, weight in state["state_dict"].items():
            weight.copy_(found["state_dict"][name])
        return [value.clone() for moments in found["optimizer_states"][0].values() for value in moments.values()]

    def save(path, is_folder):
        return partial(save_now, state, path, is_folder, Group())

    yield Case("Save a file, to torch.save", plain_save, save("file.ckpt", False), ("plain.ckpt", "file.ckpt"))
    yield Case("load_checkpoint, to torch.load", lambda: torch.load("run.ckpt"), lambda: L.load_checkpoint("run.ckpt"))
    yield Case("fit(ckpt_path=file)", partial(resume, "unchecked.ckpt"), partial(resume, "run.ckpt"))
    yield Case("validate(ckpt_path=file)", partial(validate, "unchecked.ckpt"), partial(validate, "run.ckpt"))
    on_disk = (partial(validate_on_disk, path) for path in ("unchecked.ckpt", "run.ckpt"))
    yield Case("The same, offloaded to disk", *on_disk)
    folders = ("plain-folder.ckpt", "folder.ckpt")
    plain_folder_save = partial(dcp.save, state, checkpoint_id=folders[0])
    yield Case("Save a folder, to torch's save", plain_folder_save, save(folders[1], True), folders)
    yield Case("Load a folder, to plain torch", plain_folder_load, folder_load)


def capture_case(model):
    batches = torch.utils.data.DataLoader(range(ROWS * len(model.layers)), ROWS)
    trainer(callbacks=[SaveLogits("capture")]).predict(model, batches, return_predictions=False)
    index = Path(shutil.copytree("capture", "unchecked"), "pass-00000", "index.json")
    facts = json.loads(index.read_text())
    index.write_text(json.dumps({key: value for key, value in facts.items() if key not in ("checksums", "crc")}))

    def read(dirpath):
        return load_activations(dirpath)["logits"][:]

    return Case("Read a capture", partial(read, "unchecked"), partial(read, "capture"), target=None)


def seconds(work, output):
    if output and os.path.exists(output):
        shutil.rmtree(output) if os.path.isdir(output) else os.remove(output)
    start = time.perf_counter()
    result = work()
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("fulmen").setLevel(logging.WARNING)
    model = Model(options.layers)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for case in (*checkpoint_cases(model), capture_case(model)):
            sides = list(zip((case.without_checksums, case.with_checksums), case.outputs, strict=True))
            times = [[seconds(*side) for side in sides] for _ in range(1 + options.repeats)][1:]
            before, after = (1000 * statistics.median(side) for side in zip(*times, strict=True))
            print(f"{case.name:32} {after / before:.2f}x ({after:.0f} ms for {before:.0f}){target_note(case.target)}")


if __name__ == "__main__":
    main()
