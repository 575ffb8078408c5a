"""A damaged checkpoint never loads a wrong value, however it is read."""

import io
import itertools
import os
import pickle
import shutil
import warnings
import zipfile
from collections import deque
from functools import partial
from pathlib import Path

import fsspec
import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import EMA, ModelCheckpoint
from fulmen.checkpoints.errors import DamagedCheckpointError
from fulmen.checkpoints.io import open_checkpoint
from fulmen.checkpoints.saver import save_now
from fulmen.strategies.comm.group import Group
from support.flips import assert_no_flip_is_silent, flip, flip_counts, flip_in_values
from support.matrix import Setup, assert_close, setups, weights
from support.paths import FIXTURES
from support.proc import from_proc, needs_io_counts
from support.sharding import run_checks

ONE = Setup("auto", 1)
MODES = ["whole", "mapped", "streamed"]


class Net(L.Module):
    def __init__(self, width=6):
        super().__init__()
        self.blocks = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width))

    def training_step(self, batch, batch_idx):
        return self.blocks(batch).square().mean()

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def data(width=6):
    return DataLoader(torch.randn(8, width, generator=torch.Generator().manual_seed(0)))


def fit(setup=ONE, ckpt_path=None, callbacks=(), module=None, width=6, steps=2):
    L.seed_everything(0, verbose=False)
    trainer = setup.trainer(max_steps=steps, callbacks=[EMA(0.5), *callbacks], limit_val_batches=0)
    trainer.fit(module or Net(width), data(width), ckpt_path=ckpt_path)
    return trainer


def plain(value):
    """Nested values in a form that `==` compares bit for bit."""
    if isinstance(value, torch.Tensor | numpy.ndarray):
        return str(value.dtype), tuple(value.shape), repr(value.tolist())
    if isinstance(value, dict):
        return [(key, plain(item)) for key, item in value.items()]
    return [plain(item) for item in value] if isinstance(value, list | tuple | deque) else repr(value)


def write_fabric_file(path):
    fabric = L.Fabric(accelerator="cpu", devices=1)
    module = Net().blocks
    model, optimizer = fabric.setup(module, torch.optim.Adam(module.parameters()))
    fabric.backward(model(torch.ones(6)).sum())
    optimizer.step()
    fabric.save(path, {"model": model, "optimizer": optimizer, "step": 1})


def write_export(path):
    fit().save_checkpoint("source.ckpt")
    L.export_checkpoint("source.ckpt", path)


WRITERS = {
    "file.ckpt": lambda path: fit().save_checkpoint(path),
    "folder.ckpt": lambda path: fit().save_checkpoint(path, sharded=True),
    "fabric.ckpt": write_fabric_file,
    "export.safetensors": write_export,
    "released.ckpt": lambda path: shutil.copy(FIXTURES / "version_1.ckpt", path),
}


@flip_counts
@pytest.mark.parametrize("name", WRITERS)
def test_no_flipped_bit_loads_a_wrong_value(name, count):
    path = os.path.abspath(name)
    WRITERS[name](path)
    expected = plain(L.load_checkpoint(path))

    def check(source, mode, **options):
        assert plain(open_checkpoint(source, True, mode, **options)) == expected

    checks = [partial(check, path, mode) for mode in MODES]
    checks += [partial(check, path, "mapped", loads=()), partial(check, f"file://{path}", "mapped")]
    assert_no_flip_is_silent(path, count, checks, DamagedCheckpointError)


@pytest.mark.thorough
def test_no_bit_of_the_zips_headers_and_directory_loads_a_wrong_value():
    """The tensors have one size, so that nothing but a checksum tells them apart."""
    state = {"state_dict": {name: torch.randn(2) for name in "ab"}}
    torch.save(state, "a.ckpt")
    for position in range(os.path.getsize("a.ckpt")):
        for bit in range(8):
            flip("a.ckpt", position, bit)
            for mode in MODES:
                try:
                    assert plain(open_checkpoint("a.ckpt", True, mode)) == plain(state), (position, bit, mode)
                except DamagedCheckpointError as error:
                    assert "a.ckpt" in str(error)
            flip("a.ckpt", position, bit)


@pytest.mark.parametrize("name", ["file.ckpt", "folder.ckpt"])
def test_an_evaluation_verifies_the_average_but_not_the_optimizer_that_it_leaves_on_disk(name):
    WRITERS[name](name)
    saved = L.load_checkpoint(name)
    flip_in_values(name, saved["optimizer_states"][0]["state"]["blocks.0.weight"]["exp_avg"])
    module = Net()
    ONE.trainer().validate(module, data(), name, verbose=False)
    assert_close(module.state_dict(), saved["state_dict"], tolerance=0)
    with pytest.raises(DamagedCheckpointError, match=name):
        fit(ckpt_path=name)

    flip_in_values(name, saved["callbacks"][EMA(0.5).state_key]["parameters"]["blocks.0.weight"])
    with pytest.raises(DamagedCheckpointError, match=name):
        ONE.trainer(callbacks=[EMA(0.5)]).validate(Net(), data(), name)


def test_a_tensor_inside_a_pickled_object_is_verified():
    layer = nn.Linear(4, 4).requires_grad_(False)
    torch.save({"layer": layer, "state_dict": {"a": torch.ones(4, 4)}}, "a.ckpt")
    assert torch.equal(open_checkpoint("a.ckpt", False, loads=())["layer"].weight, layer.weight)
    flip_in_values("a.ckpt", layer.weight)
    for mode in MODES:
        with pytest.raises(DamagedCheckpointError, match=r"a\.ckpt is damaged"):
            open_checkpoint("a.ckpt", False, mode, loads=())


@pytest.mark.parametrize("sharded", [False, True], ids=["file", "folder"])
def test_tensors_of_any_kind_load_in_every_mode(sharded):
    matrix = torch.randn(6, 4)
    views = {"tied": matrix, "rows": matrix[2:4], "transposed": matrix.T, "empty": matrix[:0], "scalar": matrix[0, 0]}
    for other in (matrix > 0, torch.randn(3, dtype=torch.complex64).conj(), nn.Parameter(matrix + 1)):
        state = {"matrix": matrix, **views, "other": other}
        save_now({"state_dict": state}, "a.ckpt", sharded, Group())
        for mode, loads in itertools.product(MODES, (None, ())):
            assert plain(open_checkpoint("a.ckpt", True, mode, loads=loads)["state_dict"]) == plain(state)


def test_a_tensor_that_several_threads_verify_is_refused_also_when_only_other_rows_are_read():
    large = torch.randn(5000, 1000)
    torch.save({"state_dict": {"large": large}}, "a.ckpt")
    for mode in MODES:
        assert torch.equal(open_checkpoint("a.ckpt", True, mode)["state_dict"]["large"], large)
    flip_in_values("a.ckpt", large[:2500])
    for mode in MODES:
        with pytest.raises(DamagedCheckpointError, match=r"a\.ckpt is damaged"):
            open_checkpoint("a.ckpt", True, mode, loads=())["state_dict"]["large"][:1]


def test_a_large_chunk_is_verified_with_all_that_surrounds_its_values():
    state = {"first": torch.ones(3), "large": torch.randn(1100, 1000), "last": torch.ones(3)}
    save_now({"state_dict": state}, "a.ckpt", True, Group())
    assert_close(L.load_checkpoint("a.ckpt")["state_dict"], state, tolerance=0)
    [record] = open_checkpoint("a.ckpt", True)["state_dict"]["large"].records
    for place in [*range(0, 800, 47), record.length // 4, record.length * 3 // 4, *range(-900, 0, 47)]:
        position = record.offset + place % record.length
        flip(record.file.path, position)
        with pytest.raises(DamagedCheckpointError, match=r"__0_0\.distcp is damaged: state_dict\.large"):
            L.load_checkpoint("a.ckpt")
        flip(record.file.path, position)


def test_an_interrupted_read_is_not_taken_for_damage():
    class Interrupts(io.BytesIO):
        def readinto(self, buffer):
            if len(buffer) == 40_000:
                raise KeyboardInterrupt
            return super().readinto(buffer)

    stream = Interrupts()
    torch.save({"state_dict": {"a": torch.ones(100, 100), "b": torch.ones(3)}}, stream)
    stream.seek(0)
    with pytest.raises(KeyboardInterrupt):
        L.load_checkpoint(stream)


def rezip(path, compression):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)


@pytest.fixture
def without_torchs_checksums():
    torch.serialization.set_crc32_options(False)
    yield
    torch.serialization.set_crc32_options(True)


@pytest.mark.parametrize("form", ["saved", "oldest format", "zipped", "compressed", "no checksums"])
def test_a_checkpoint_that_the_user_has_edited_and_saved_again_loads(form, request):
    fit().save_checkpoint("a.ckpt")
    edited = torch.load("a.ckpt", weights_only=True)
    edited["state_dict"]["blocks.0.weight"] += 1
    if form == "no checksums":
        request.getfixturevalue("without_torchs_checksums")
    torch.save(edited, "a.ckpt", _use_new_zipfile_serialization=form != "oldest format")
    if form in ("zipped", "compressed"):
        rezip("a.ckpt", zipfile.ZIP_STORED if form == "zipped" else zipfile.ZIP_DEFLATED)
    try:
        weights_only = bool(torch.load("a.ckpt", weights_only=True))
    except pickle.UnpicklingError:  # the oldest format, in torch 2.16
        weights_only = False
        with pytest.raises(RuntimeError, match=r"format of torch before 1\.6.*weights_only=False"):
            L.load_checkpoint("a.ckpt")
    for mode in MODES:
        assert plain(open_checkpoint("a.ckpt", weights_only, mode)["state_dict"]) == plain(edited["state_dict"])


def test_fulmens_files_have_checksums_even_if_the_script_has_switched_torchs_off(without_torchs_checksums):
    fit().save_checkpoint("a.ckpt")
    assert not torch.serialization.get_crc32_options()
    flip_in_values("a.ckpt", L.load_checkpoint("a.ckpt")["state_dict"]["blocks.0.weight"])
    with open("a.ckpt", "rb") as stream, pytest.raises(DamagedCheckpointError, match=r"a\.ckpt.* is damaged"):
        L.load_checkpoint(stream)


def test_a_shard_of_another_checkpoint_is_refused():
    for steps in (1, 2):
        fit(steps=steps).save_checkpoint(f"{steps}.ckpt", sharded=True)
    shutil.copy("1.ckpt/__0_0.distcp", "2.ckpt")
    with pytest.raises(DamagedCheckpointError, match=r"2\.ckpt/__0_0\.distcp is damaged"):
        L.load_checkpoint("2.ckpt")


def test_a_folder_of_the_first_release_is_verified_by_the_checksums_inside_its_chunks():
    shutil.copytree(FIXTURES / "version_1_sharded.ckpt", "old.ckpt")
    file = flip_in_values("old.ckpt", L.load_checkpoint("old.ckpt")["state_dict"]["blocks.0.layer.weight"])
    for mode in MODES:
        with pytest.raises(DamagedCheckpointError, match=str(file)):
            open_checkpoint("old.ckpt", True, mode)


FIXTURE_WEIGHTS = {"matrix": torch.arange(6.0).view(2, 3) + 0.5}


def write_fixtures():
    save_now({"state_dict": FIXTURE_WEIGHTS}, "checksums_1.ckpt", True, Group())
    L.export_checkpoint("checksums_1.ckpt", "checksums_1.safetensors")


@pytest.mark.parametrize("name", ["checksums_1.ckpt", "checksums_1.safetensors"])
def test_checksums_of_version_1_stay_readable(name):
    """The files are what `write_fixtures` wrote. Never write them again."""
    (shutil.copytree if name.endswith(".ckpt") else shutil.copy)(FIXTURES / name, name)
    assert_close(L.load_checkpoint(name)["state_dict"], FIXTURE_WEIGHTS, tolerance=0)
    flip_in_values(name, FIXTURE_WEIGHTS["matrix"])
    with pytest.raises(DamagedCheckpointError, match="matrix does not match its checksum"):
        L.load_checkpoint(name)


@pytest.mark.parametrize("sharded", [False, True], ids=["file", "folder"])
def test_last_falls_back_on_a_remote_store(sharded, tmp_path):
    url, store = f"memory://{tmp_path.name}/run", fsspec.filesystem("memory")
    for steps in (1, 2):
        fit(steps=steps).save_checkpoint(f"{url}/{steps}.ckpt", sharded=sharded)
    values = L.load_checkpoint(f"{url}/2.ckpt")["state_dict"]["blocks.0.weight"].numpy().tobytes()
    file = f"{url}/2.ckpt/__0_0.distcp" if sharded else f"{url}/2.ckpt"
    store.pipe(file, store.cat(file).replace(values, bytes(len(values))))
    with pytest.warns(UserWarning, match=f"Passing over a damaged checkpoint. {file}"):
        assert fit(ckpt_path="last", callbacks=[ModelCheckpoint(url)]).ckpt_path == f"{url}/1.ckpt"


# Under each strategy

#: The ranks each verify a part of a weight of this width.
WIDE = 160


class CountsLoads(Net):
    loads = 0

    def on_load_checkpoint(self, checkpoint):
        self.loads += 1


def on_first_rank(trainer, action):
    """Every rank gets what `action` returns."""
    trainer.strategy.barrier()
    return trainer.strategy.broadcast(action() if trainer.is_global_zero else None)


def zero_last_file(path):
    file = max(Path(path).glob("*.distcp"), default=Path(path))
    file.write_bytes(bytes(file.stat().st_size))
    return file


def check_damage_is_raised_on_every_rank_and_last_falls_back(setup):
    def saver():
        return [ModelCheckpoint("run", "{step}", every_n_train_steps=1, save_top_k=-1, enable_version_counter=False)]

    trainer = fit(setup, None, saver(), width=WIDE, steps=3)
    unbroken = weights(trainer)
    # The last rows are the last rank's to verify.
    flipped = on_first_rank(trainer, lambda: flip_in_values("run/step=3.ckpt", unbroken["blocks.1.weight"]))
    zeroed = on_first_rank(trainer, lambda: zero_last_file("run/step=2.ckpt"))
    for step, file in ((3, flipped), (2, zeroed)):
        module = Net(WIDE)
        before = module.blocks[0].weight.detach().clone()
        with pytest.raises(DamagedCheckpointError, match=str(file)):
            fit(setup, f"run/step={step}.ckpt", module=module, width=WIDE)
        assert torch.equal(module.blocks[0].weight, before)

    module = CountsLoads(WIDE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = fit(setup, "last", saver(), module, width=WIDE, steps=3)
    assert (Path(trainer.ckpt_path).name, module.loads) == ("step=1.ckpt", 1)
    assert_close(weights(trainer), unbroken, tolerance=0)
    said = [str(warning.message) for warning in caught if "Passing over a damaged" in str(warning.message)]
    if trainer.is_global_zero:
        assert sorted(file for file in (flipped, zeroed) for text in said if str(file) in text) == [zeroed, flipped]


def check_one_ranks_damaged_copy_is_raised_on_every_rank(setup):
    """Each rank has a copy of its own, as on nodes without a shared disk. The damage is in rank 0's rows."""
    trainer = fit(setup, width=WIDE)
    trainer.save_checkpoint("whole.ckpt", sharded=False)
    copy = shutil.copy("whole.ckpt", f"copy-{trainer.global_rank}.ckpt")
    if trainer.global_rank == setup.world - 1:
        flip_in_values(copy, L.load_checkpoint(copy)["state_dict"]["blocks.0.weight"][:1])
    with pytest.raises(DamagedCheckpointError, match=rf"copy-{setup.world - 1}\.ckpt is damaged"):
        fit(setup, copy, width=WIDE)


def check_fabric_raises_on_every_rank(setup):
    strategy = L.strategies.OffloadStrategy(".") if setup.strategy == "disk" else setup.strategy
    fabric = L.Fabric(accelerator="cpu", devices=setup.world, strategy=strategy)
    module = Net(WIDE).blocks
    model, optimizer = fabric.setup(module, torch.optim.Adam(module.parameters()))
    fabric.save("fabric.ckpt", {"model": model, "optimizer": optimizer})
    weight = model.state_dict()["1.weight"].clone()
    on_first_rank(fabric, lambda: flip_in_values("fabric.ckpt", weight))
    for state in ({"model": model, "optimizer": optimizer}, {"model": model}):
        with pytest.raises(DamagedCheckpointError, match=r"fabric\.ckpt"):
            fabric.load("fabric.ckpt", state)
    with pytest.raises(DamagedCheckpointError, match=r"fabric\.ckpt"):
        fabric.load_raw("fabric.ckpt", model)
    fabric.teardown()


@setups(1, 2, 3, thorough=["ddp-2", "zero1-2", "zero2-3", "fsdp-3"])
def test_damage_under_every_strategy(setup):
    checks = [
        check_damage_is_raised_on_every_rank_and_last_falls_back,
        check_one_ranks_damaged_copy_is_raised_on_every_rank,
        check_fabric_raises_on_every_rank,
    ]
    run_checks(setup, checks)


def share_read_to_verify(setup):
    trainer = fit(setup, width=512)
    shares = []
    for sharded in (False, True, False, True):  # The first two also read the modules that they import.
        trainer.save_checkpoint("big.ckpt", sharded=sharded)
        before = from_proc("io", "rchar")
        open_checkpoint("big.ckpt", True, "streamed", group=trainer.strategy.mesh.world)
        shares.append((from_proc("io", "rchar") - before) / (8 * 512 * 512 * 4))
    return shares[2:]


@needs_io_counts
@pytest.mark.thorough
def test_each_of_three_ranks_reads_a_third_to_verify_a_checkpoint():
    for shares in Setup("fsdp", 3).run(share_read_to_verify):
        assert all(0.3 < share < 0.45 for share in shares), shares
