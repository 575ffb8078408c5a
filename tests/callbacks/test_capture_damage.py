"""A damaged capture gives an error with the file's name, never a wrong or a missing row. A large one stays small."""

import json
import os
import pickle
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import SaveLogits, load_activations
from fulmen.callbacks.rows.checksums import DamagedCaptureError
from fulmen.callbacks.rows.writer import Batch, PassWriter, begin_pass
from support.flips import assert_no_flip_is_silent, flip, flip_counts, flip_in_values
from support.models.capture import Net, loader, trainer
from support.paths import FIXTURES
from support.proc import needs_proc, peak_resident_mib
from support.ranks import run_ranks

ORDER = [4, 2, 0, 1, 3]
LOGITS = torch.arange(5.0)[:, None] * torch.tensor([1.0, 0.5])
PASS = Path("out/pass-00000")


class Scales(L.Module):
    def predict_step(self, batch, batch_idx):
        return batch[:, None] * torch.tensor([1.0, 0.5])

    validation_step = predict_step


def capture(dirpath="out", stage="validate"):
    """Three chunks."""
    callback = SaveLogits(dirpath, labels=lambda batch: batch % 2, chunk_bytes=1)
    getattr(trainer(callbacks=[callback]), stage)(Scales(), DataLoader(range(5), 2, sampler=ORDER))


def assert_whole(dirpath="out", stage="validate"):
    rows = load_activations(dirpath)
    assert (rows.complete, rows.stage, rows.epoch, rows.step) == (True, stage, 0, 0)
    assert (rows.indices.tolist(), rows.steps.tolist()) == (list(range(5)), [0] * 5)
    columns = {name: rows[name][:] for name in rows}
    torch.testing.assert_close(columns, {"logits": LOGITS, "labels": torch.arange(5) % 2}, rtol=0, atol=0)


@flip_counts
def test_no_flipped_bit_gives_a_wrong_row(count):
    capture()
    assert_no_flip_is_silent(os.path.abspath("out"), count, [assert_whole], DamagedCaptureError)


@pytest.mark.thorough
def test_no_bit_of_the_index_and_the_row_list_gives_a_wrong_row():
    capture()
    for file in (PASS / "index.json", PASS / "rank-0.jsonl"):
        for position in range(file.stat().st_size):
            for bit in range(8):
                flip(file, position, bit)
                with pytest.raises(DamagedCaptureError, match=file.name):
                    assert_whole()
                flip(file, position, bit)


def test_checksums_of_version_1_stay_readable():
    """The folder is what `capture` wrote. Never write it again."""
    shutil.copytree(FIXTURES / "capture-checksums-1", "out")
    assert_whole()
    file = flip_in_values("out", LOGITS[:5])
    column = load_activations("out")["logits"]
    assert torch.equal(column[3], LOGITS[3])  # It is in another chunk.
    with pytest.raises(DamagedCaptureError, match=f"{file} is damaged: 0/logits does not match"):
        column[4]


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


def lose_lines(*numbers):
    def lose(path):
        lines = path.read_text().splitlines(keepends=True)
        path.write_text("".join(line for number, line in enumerate(lines) if number not in numbers))

    return lose


DAMAGE = {
    "short chunk": ("rank-0-00001.safetensors", halve),
    "empty chunk": ("rank-0-00001.safetensors", lambda path: path.write_text("")),
    "another chunk": ("rank-0-00001.safetensors", lambda path: shutil.copy(PASS / "rank-0-00000.safetensors", path)),
    "short index": ("index.json", halve),
    "empty index": ("index.json", lambda path: path.write_text("")),
    "no index": ("index.json", Path.unlink),
    "first line lost": ("rank-0.jsonl", lose_lines(0)),
    "last chunk's line lost": ("rank-0.jsonl", lose_lines(2)),
    "end lost": ("rank-0.jsonl", lose_lines(1, 2, 3)),
    "no row list": ("rank-0.jsonl", Path.unlink),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_and_other_passes_still_open(kind):
    name, damage = DAMAGE[kind]
    capture()
    damage(PASS / name)
    with pytest.raises(DamagedCaptureError, match=f"{PASS / name} is damaged"):
        assert_whole()
    capture(stage="predict")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_whole(stage="predict")
    with pytest.raises(DamagedCaptureError, match=f"{PASS / name} is damaged"):
        load_activations("out", "validate")["logits"][:]


def test_an_older_pass_is_not_given_in_silence_for_one_that_cannot_be_read():
    capture()
    capture()
    Path("out/pass-00001/index.json").write_text("")
    with pytest.warns(UserWarning, match=r"pass-00001/index\.json is damaged"):
        assert load_activations("out", "validate").folder.name == "pass-00000"


def test_a_resumed_epoch_does_not_lose_its_first_batches_in_silence():
    first = trainer(callbacks=[SaveLogits("out", stages="train")], max_steps=2)
    first.fit(Net(lr=0), loader())
    first.save_checkpoint("half.ckpt")
    trainer(callbacks=[SaveLogits("out", stages="train")]).fit(Net(lr=0), loader(), ckpt_path="half.ckpt")
    assert len(load_activations("out").indices) == 7
    halve(PASS / "index.json")
    with pytest.raises(DamagedCaptureError, match=r"pass-00000/index\.json"):
        load_activations("out")


def test_a_lost_line_is_noticed_in_a_capture_without_checksums():
    shutil.copytree(FIXTURES / "capture-v1", "out")
    lose_lines(0)(PASS / "rank-1.jsonl")
    with pytest.raises(DamagedCaptureError, match=r"rank-1\.jsonl is damaged: the line of rank-1-00000"):
        load_activations("out")


def write_rows(batches):
    """Each batch is its indices and its values."""
    facts = {"stage": "predict", "epoch": 0, "step": 0, "loaders": 1, "world_size": 1, "start": 0}
    writer = PassWriter(Path("out", begin_pass(Path("out"), **facts)), 0, 2**23)
    for place, (indices, values) in enumerate(batches):
        writer.add(Batch(0, place, place, indices.tolist(), {"x": values}))
    writer.close(complete=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.uint16, torch.complex64])
def test_shuffled_and_repeated_rows_of_any_type_come_back_in_order(dtype):
    values = torch.tensor([0, 1, 2, 0, 4]).to(dtype)
    write_rows([(torch.tensor(part), torch.stack([values[i] for i in part])) for part in ([4, 0, 2], [3, 1, 4])])
    column = pickle.loads(pickle.dumps(load_activations("out")["x"]))
    assert (column[:].dtype, column[:].tolist()) == (dtype, values.tolist())
    assert column.steps.tolist() == [0, 1, 0, 1, 0]


def mib_to_open_and_read():
    load_activations(FIXTURES / "capture-v1")["logits"][:]  # This loads the code.
    start = peak_resident_mib()
    column = load_activations("out")["x"]
    opened = peak_resident_mib()
    values = column[:]
    read = peak_resident_mib()
    assert torch.equal(values, torch.arange(10**6, dtype=torch.int32)[:, None].expand(-1, 2))
    return opened - start, read - opened


@needs_proc
@pytest.mark.parametrize("is_shuffled", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_million_small_rows_take_memory_near_their_size(is_shuffled):
    order = torch.randperm(10**6) if is_shuffled else torch.arange(10**6)
    write_rows((part, part.int()[:, None].repeat(1, 2)) for part in order.split(1000))
    size = sum(file.stat().st_size for file in PASS.iterdir()) / 2**20
    [(to_open, to_read)] = run_ranks(1, mib_to_open_and_read)
    print(json.dumps({"on disk": size, "to open": to_open, "to read": to_read}))
    assert to_open + to_read < (4 if is_shuffled else 3) * size
