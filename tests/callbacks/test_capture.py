"""SaveActivations, SaveLogits and load_activations, against plain forward passes."""

import copy
import json
import os
import pickle
import re
import runpy
import shutil
import signal
import sys
import threading
import warnings
from collections import OrderedDict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import fulmen as L
from fulmen.callbacks import ModelCheckpoint, SaveActivations, SaveLogits, load_activations
from fulmen.strategies import Strategy
from fulmen.strategies.errors import ConfigurationError
from support.matrix import Setup, assert_close, setups, weights
from support.paths import EXAMPLES, FIXTURES
from support.proc import needs_proc, peak_resident_mib
from support.ranks import RankFailure, run_ranks

X = torch.randn(7, 4, generator=torch.Generator().manual_seed(0))
Y = torch.tensor([0, 1, 2, 0, 1, 2, 0])
DATA = TensorDataset(X, Y)
ALL = ("train", "validate", "test", "predict")
trainer = Setup("auto", 1).trainer


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.act = nn.Linear(4, 4), nn.ReLU(inplace=True)

    def forward(self, x):
        return self.act(self.linear(x)) + x


class Net(L.Module):
    def __init__(self, lr=0.1, dropout=0.0):
        super().__init__()
        torch.manual_seed(1)
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(4, 3)
        self.lr, self.dropout = lr, nn.Dropout(dropout)

    def forward(self, x):
        return self.head(self.dropout(self.blocks[1](self.blocks[0](x))))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return {"logits": self(batch[0])}

    def test_step(self, batch, batch_idx):
        self(batch[0])

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


class Runs(L.Module):
    """Its step is a function of the module and the batch."""

    def __init__(self, step, **layers):
        super().__init__()
        self.step = step
        for name, layer in layers.items():
            self.add_module(name, layer)

    def validation_step(self, batch, batch_idx):
        return self.step(self, batch)


@dataclass
class Output(OrderedDict):
    """Like Hugging Face's outputs: the fields that are not None are also its items."""

    loss: torch.Tensor | None = None
    logits: torch.Tensor | None = None
    hidden_states: tuple | None = None

    def __post_init__(self):
        self.update({name: value for name, value in vars(self).items() if value is not None})


class Returns(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def loader(**options):
    return DataLoader(DATA, 2, **options)


@torch.no_grad()
def plain(state=None):
    net = Net()
    net.load_state_dict(state or net.state_dict())
    first = net.blocks[0](X)
    inner = {"blocks.0": first, "blocks.1": net.blocks[1](first), "blocks.0.linear": net.blocks[0].linear(X)}
    return {**inner, "head": net(X), "logits": net(X), "labels": Y}


def read(folder, *args, **options):
    return {name: column[:] for name, column in load_activations(folder, *args, **options).items()}


def check(rows, names, expected, indices=range(7)):
    assert sorted(rows) == sorted(names)
    assert rows.indices.tolist() == list(indices)
    assert_close({name: rows[name][:] for name in names}, {name: expected[name][list(indices)] for name in names})


def captured(model, data, layers=None, **options):
    callback = SaveLogits("out", **options) if layers is None else SaveActivations("out", layers, **options)
    trainer(callbacks=[callback]).validate(model, data, verbose=False)
    return read("out")


def assert_nothing_is_left(model, *callbacks):
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())
    assert not any(thread.name.startswith("fulmen-capture") for thread in threading.enumerate())
    assert all(len(pickle.dumps(callback)) < 2000 for callback in callbacks)


# Every strategy


def every_stage(setup):
    warnings.filterwarnings("error", ".*(incomplete|captured).*")
    inner, outer = ["blocks.0", "blocks.1", "blocks.0.linear"], ["logits", "labels"]
    callbacks = [
        SaveActivations("inner", [Block, "blocks.0.linear"], ALL, chunk_bytes=150),
        SaveLogits("outer", stages=ALL, labels=1),
    ]

    def check_both(expected, *args, indices=range(7), **options):
        check(load_activations("inner", *args, **options), inner, expected, indices)
        check(load_activations("outer", *args, **options), outer, expected, indices)

    # On 3 ranks, the last round and the second loader leave ranks without a batch.
    validation = [loader(shuffle=True), DataLoader(DATA, sampler=[5])]
    model, fitter = Net(), setup.trainer(callbacks=callbacks, max_epochs=2, num_sanity_val_steps=1)
    fitter.fit(model, loader(), validation)
    trained = weights(fitter)
    check_both(plain(trained), "validate")
    check_both(plain(trained), "validate", indices=[5], dataloader_idx=1)
    assert not torch.allclose(read("outer", "validate", 0)["logits"], plain(trained)["logits"])
    assert len(list(Path("outer").iterdir())) == 4  # none for the sanity check
    training = load_activations("inner", "train", 0)
    assert sorted(training) == sorted(inner)
    assert training.steps.tolist() == [index // 2 // setup.world for index in range(7)]
    assert_close(training["blocks.1"][: 2 * setup.world], plain()["blocks.1"][: 2 * setup.world])

    fitter.test(model, loader(sampler=DistributedSampler(DATA, setup.world, fitter.global_rank)))  # repeats samples
    check_both(plain(trained), "test")
    fitter.predict(model, list(loader())[fitter.global_rank :: setup.world])  # tells no indices
    check_both(plain(trained))
    assert load_activations("outer").stage == "predict"

    bare = setup.trainer(max_epochs=2)
    bare.fit(Net(), loader())
    assert_close(weights(bare), trained, 0)
    return len(training.indices)


@setups(1, 2, 3)
def test_each_sample_is_captured_once_in_order_in_every_stage(setup):
    assert setup.run(every_stage) == [7] * setup.world


# Layers and values


@pytest.mark.parametrize(
    ("layers", "names"),
    [
        ("blocks.*", ["blocks.0", "blocks.1"]),
        ("**.linear", ["blocks.0.linear", "blocks.1.linear"]),
        ([nn.Linear, "head"], ["blocks.0.linear", "blocks.1.linear", "head"]),
    ],
)
def test_layers_are_chosen_by_glob_or_class(layers, names):
    assert list(captured(Net(), loader(), layers)) == names


def test_inputs_are_stored_before_the_layer_changes_them():
    rows = captured(Net(), loader(), "blocks.0.act", inputs=True)
    assert_close(rows, {"blocks.0.act": plain()["blocks.0.linear"]})
    model = Runs(lambda self, batch: self.f(batch[0], mask=batch[1], on=True), f=Returns(lambda x, mask, on: x))
    assert_close(captured(model, loader(), "f", inputs=True), {"f/0": X, "f/mask": Y})


def test_tuples_dicts_and_output_objects_give_a_column_for_each_tensor():
    @dataclass
    class Plain:
        value: torch.Tensor

    layer = Returns(lambda x: (x, None, {"a": Output(x.sum(), x + 1, (x + 2, x + 3))}, Plain(x + 4)))
    rows = captured(Runs(lambda self, batch: self.f(batch[0]), f=layer), loader(), "f")
    names = ["f/0", "f/2/a/logits", "f/2/a/hidden_states/0", "f/2/a/hidden_states/1", "f/3/value"]
    assert_close(rows, {name: X + i for i, name in enumerate(names)})


def test_a_layer_that_is_called_twice_or_only_sometimes():
    model = Runs(lambda self, batch: [self.f(batch[0]), 2 in batch[1] and self.f(-batch[0])], f=nn.Identity())
    assert_close(captured(model, loader(), "f"), {"f": X, "f#2": -X[2:6]})
    assert load_activations("out")["f#2"].indices.tolist() == [2, 3, 4, 5]


def test_a_layer_that_is_never_called_is_named():
    model = Runs(lambda self, batch: self.f(batch[0]), f=nn.Identity(), idle=nn.Identity())
    with pytest.warns(UserWarning) as caught:
        assert list(captured(model, loader(), "*", batch_dim={"ff": 0})) == ["f"]
    assert re.search(r"captured for \['idle'\].*'ff'.*Did you mean 'f'", " ".join(str(w.message) for w in caught))


def test_sequences_of_varying_length_with_the_batch_on_the_second_axis():
    sequences, lstm = [X[:length] for length in (2, 3, 5, 1, 4)], nn.LSTM(4, 3)
    data = DataLoader(sequences, 2, collate_fn=lambda items: (pad_sequence(items), [len(item) for item in items]))
    rows = captured(Runs(lambda self, batch: self.lstm(batch[0]), lstm=lstm), data, "lstm", batch_dim=1)
    assert [len(row) for row in rows["lstm/0"]] == [3, 3, 5, 5, 4]
    assert rows["lstm/1/0"].shape == (5, 1, 3)

    model = Runs(lambda self, batch: self.lstm(pack_padded_sequence(*batch, enforce_sorted=False)), lstm=lstm)
    packed = captured(model, data, "lstm", batch_dim={"lstm/1/0": 1, "lstm/1/*": None}, labels=1)
    assert list(packed) == ["lstm/0", "lstm/1/0", "labels"]
    for i, (sequence, length) in enumerate(zip(sequences, packed["labels"], strict=True)):
        expected = lstm(sequence)[0].detach()
        assert_close([rows["lstm/0"][i][:length], packed["lstm/0"][i][:length]], [expected, expected])
        assert_close(packed["lstm/1/0"][i, 0], expected[-1])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_the_nested_tensors_inside_torchs_encoder_are_padded():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    x, mask = X[:6].view(2, 3, 4), torch.tensor([[False, False, True], [False] * 3])
    model = Runs(lambda self, batch: self.encoder(batch, src_key_padding_mask=mask), encoder=encoder)
    rows = captured(model, DataLoader(x, 2), ["encoder", "encoder.layers.0"])
    assert_close(rows["encoder.layers.0"], rows["encoder"])


def test_transform_and_dtype_apply_before_storing_and_spare_integers_and_labels():
    rows = captured(Net(), loader(), transform=lambda x: x.topk(2), dtype="bfloat16", labels=lambda batch: batch[0])
    top = plain()["logits"].topk(2)
    expected = {"logits/values": top.values.bfloat16(), "logits/indices": top.indices, "labels": X}
    torch.testing.assert_close(rows, expected)


@pytest.mark.parametrize("kind", ["none", "loss", "labels", "object", "tensor"])
def test_logits_come_from_the_step_or_else_from_the_module(kind):
    class Model(L.Module):
        def forward(self, x):
            return Output(logits=x + 1, hidden_states=(x,))

        def validation_step(self, batch, batch_idx):
            logits = self(batch["x"]).logits.add_(1)
            results = {"loss": logits.sum(), "labels": {"y": batch["y"]}, "object": Output(logits=logits)}
            return {**results, "tensor": logits}.get(kind)

    data = DataLoader([{"x": x, "y": y} for x, y in DATA], 2)
    assert_close(captured(Model(), data, labels="y"), {"logits": X + 1 + (kind in ("object", "tensor")), "labels": Y})


def test_indices_may_come_from_the_batch():
    batches = [(X[[5, 1]], torch.tensor([50, 10])), (X[[3]], torch.tensor([30]))]
    assert_close(captured(Net(), batches, indices=1)["logits"], plain()["logits"][[1, 3, 5]])
    assert load_activations("out").indices.tolist() == [10, 30, 50]


def test_names_are_never_paths():
    model = Runs(lambda self, batch: self.f(batch[0]), f=Returns(lambda x: {"../../up": x}))
    assert_close(captured(model, loader(), "f"), {"f/../../up": X})
    assert_close(captured(Net(), loader(), "head"), {"head": plain()["head"]})
    assert_close(captured(Runs(lambda self, batch: batch[0]), loader(), key="__metadata__"), {"__metadata__": X})
    assert len({path.stat().st_mode for path in Path().rglob("*.*")}) == 1
    assert {path.name for path in Path().rglob("*.*")} == {"index.json", "rank-0.jsonl", "rank-0-00000.safetensors"}


@pytest.mark.parametrize("part", ["whole", "block", "in place"])
def test_code_that_was_compiled_and_run_earlier_is_captured_and_stays_compiled(part):
    torch.compiler.reset()
    runs = []

    def backend(graph, inputs):
        return lambda *args: (runs.append(1), graph(*args))[1]

    model = Net()
    if part == "block":
        model.blocks[0] = torch.compile(model.blocks[0], backend=backend, fullgraph=True)
    elif part == "in place":
        model.blocks[0].compile(backend=backend)
    model = torch.compile(model, backend=backend) if part == "whole" else model
    data = DataLoader(DATA, 7)
    trainer().validate(model, data)
    callbacks = [SaveActivations("a", ["blocks.*", "blocks.0.linear"]), SaveLogits("b")]
    trainer(callbacks=callbacks).validate(model, data)
    check(load_activations("a"), ["blocks.0", "blocks.1", "blocks.0.linear"], plain())
    runs.clear()
    trainer().validate(model, data)
    assert runs == [1]


# Training


class Reentrant(Net):
    def forward(self, x):
        return self.head(self.blocks[1](checkpoint(self.blocks[0], x.clone().requires_grad_(), use_reentrant=True)))


class Repeats(Net):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=3)


def compiled():
    return torch.compile(Net(), backend="eager")


@pytest.mark.parametrize(("kind", "policy"), [(Net, {Block}), (compiled, {Block}), (Reentrant, None), (Repeats, None)])
def test_a_recomputed_layer_is_captured_once(kind, policy):
    strategy = Strategy(activation_checkpointing_policy=policy)
    callback = SaveActivations("out", ["blocks.0", "blocks.0.linear"], "train")
    trainer(callbacks=[callback], strategy=strategy).fit(kind(), DataLoader(DATA, 7))
    check(load_activations("out"), ["blocks.0", "blocks.0.linear"], plain())


def with_noise(x):
    return x + torch.rand_like(x)


def test_every_nth_update_is_captured_and_training_is_unchanged():
    callback = SaveActivations("out", "**", ALL, with_noise, torch.float16, every_n_steps=3)
    models = []
    for callbacks in ([], [pickle.loads(pickle.dumps(callback))]):
        models.append(Net(dropout=0.5))
        trainer(callbacks=callbacks, max_epochs=3, accumulate_grad_batches=2).fit(models[-1], loader(), loader())
    assert_close(models[1].state_dict(), models[0].state_dict(), 0)
    assert_nothing_is_left(models[1], *callbacks)
    first, newest = load_activations("out", "train", 0), load_activations("out", "train")  # the last epoch has none
    assert (first.indices.tolist(), first.steps.tolist()) == ([0, 1, 2, 3], [0] * 4)
    assert (newest.epoch, newest.indices.tolist(), newest.steps.tolist()) == (1, [4, 5, 6], [3] * 3)


def test_a_resumed_run_overwrites_nothing_and_completes_its_epoch():
    def fit(folder, **options):
        saver = ModelCheckpoint(f"{folder}-saves", "{step}", every_n_train_steps=1, save_top_k=-1)
        callback = SaveLogits(folder, stages=["train", "validate"])
        fitter = trainer(callbacks=[callback, saver], val_check_interval=2)
        fitter.fit(Net(), loader(shuffle=True), loader(), **options)

    fit("out")
    before = {path: path.read_bytes() for path in Path("out").rglob("*.*")}
    expected = [read("out", "train"), read("out", "validate", step=2), read("out", "validate", step=4)]
    for step in (1, 2):
        fit("out", ckpt_path=f"out-saves/step={step}.ckpt")
        found = [load_activations("out", "train"), *(load_activations("out", "validate", step=n) for n in (2, 4))]
        assert not any(rows.folder / "index.json" in before for rows in found)
        assert_close([{"logits": rows["logits"][:]} for rows in found], expected, 0)
    assert before == {path: path.read_bytes() for path in before}


# Faults


class Fault(L.Callback):
    def __init__(self, action):
        self.action = action

    def on_validation_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == 3:
            self.action()

    on_train_batch_start = on_validation_batch_start


def killed(stage):
    kill = Fault(partial(os.kill, os.getpid(), signal.SIGKILL))
    if stage == "validate":
        trainer(callbacks=[SaveLogits("out", chunk_bytes=1), kill]).validate(Net(), loader())
    saver = ModelCheckpoint("saves", "{step}", every_n_train_steps=2)
    trainer(callbacks=[SaveLogits("out", stages="train"), kill, saver]).fit(Net(lr=0), loader())


def test_a_killed_run_leaves_its_finished_chunks_readable_and_marked_incomplete():
    with pytest.raises(RankFailure, match=r"\[-9\]"):
        run_ranks(1, killed, "validate")
    with Path("out/pass-00000/rank-0.jsonl").open("a") as log:
        log.write('{"chunk":3,"batc')  # as if the kill had come in the middle of a line
    with pytest.warns(UserWarning, match="incomplete"):
        rows = load_activations("out")
    assert not rows.complete
    assert len(rows.indices) in (4, 6)  # the third chunk was being written
    check(rows, ["logits"], plain(), range(len(rows.indices)))


def test_a_killed_fit_has_every_row_after_its_resume():
    with pytest.raises(RankFailure, match=r"\[-9\]"):
        run_ranks(1, killed, "train")
    trainer(callbacks=[SaveLogits("out", stages="train")]).fit(Net(lr=0), loader(), ckpt_path="saves/step=2.ckpt")
    assert load_activations("out").complete
    check(load_activations("out"), ["logits"], plain())


def test_an_exception_keeps_the_rows_so_far_and_removes_the_hooks():
    model, callbacks = Net(), [SaveActivations("a", "head", ALL), SaveLogits("b", stages=ALL)]
    with pytest.raises(ZeroDivisionError):
        trainer(callbacks=[*callbacks, Fault(lambda: 1 / 0)]).validate(model, loader())
    assert_nothing_is_left(model, *callbacks)
    with pytest.warns(UserWarning, match="incomplete"):
        check(load_activations("a"), ["head"], plain(), range(6))
    trainer(callbacks=callbacks).validate(model, loader())
    check(load_activations("a"), ["head"], plain())


def test_an_error_of_the_writer_ends_the_run():
    model, callback = Net(), SaveLogits("out")
    block = Fault(lambda: Path("out/pass-00000/rank-0-00000.safetensors").mkdir())
    with pytest.raises(OSError, match=r"could not be written to .*pass-00000"):
        trainer(callbacks=[callback, block]).validate(model, loader())
    assert_nothing_is_left(model, callback)
    with pytest.warns(UserWarning, match="incomplete"):
        assert read("out") == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": "haed"}, "no layer 'haed'. Did you mean 'head'"),
        ({"layers": "block.*"}, "no layer.*Did you mean 'blocks"),
        ({"layers": nn.Bilinear}, "class Bilinear. Did you mean 'Linear'"),
        ({"layers": "blocks"}, r"never called.*'blocks\.\*'"),
        ({"layers": []}, "Give names"),
        ({"layers": [nn.ReLU()]}, "or classes"),
        ({"stages": ["validation"]}, "Did you mean 'validate'"),
        ({"stages": []}, "at least one"),
        ({"dtype": torch.int8}, "floating-point"),
        ({"transform": "mean"}, "a function"),
        ({"every_n_steps": 2}, "only with 'train'"),
        ({"every_n_steps": 0, "stages": "train"}, "1 or more"),
        ({"batch_dim": "1"}, "an axis"),
        ({"labels": 1.5}, "a key or a position"),
        ({"label": 1}, "Did you mean 'labels'"),
        ({"dirpath": "s3://bucket"}, "local path"),
        ({"dirpath": "file"}, "dirpath cannot be used"),
        ({"dirpath": "taken"}, "a folder of its own"),
    ],
)
def test_a_bad_setting_fails_before_the_first_batch(options, message):
    Path("file").touch()
    model = Net()
    model.register_forward_pre_hook(lambda *_: pytest.fail("A batch ran."))
    with pytest.raises(ConfigurationError, match=message):
        callback = SaveActivations(**{"dirpath": "out", "layers": "head", **options})
        trainer(callbacks=[callback, SaveLogits("taken")]).fit(model, loader(), loader())


@pytest.mark.parametrize(
    ("result", "options", "message"),
    [
        ({"logit": X[:2]}, {}, "key='logits' is not in what the step returns. Did you mean 'logit'"),
        (None, {}, "nothing to save"),
        (X[:2].T, {}, "4 rows, but the batch has 2 samples.*batch_dim"),
        (X[:2], {"batch_dim": 2}, "2 is not its batch axis"),
        (X[:2], {"labels": "y"}, "labels='y' is neither.*position"),
        (X[:2], {"labels": lambda batch: ["a", "b"]}, "makes a tensor"),
        (X[:2], {"indices": 0}, "one integer a sample"),
    ],
)
def test_what_cannot_be_stored_fails_at_the_first_batch(result, options, message):
    with pytest.raises(ConfigurationError, match=message):
        captured(Runs(lambda self, batch: result), loader(), **options)


# Reading


def test_rows_are_read_by_number_slice_or_list_and_only_from_their_own_chunks():
    captured(Net(), loader(), chunk_bytes=1)
    column, expected = copy.deepcopy(load_activations("out")["logits"]), plain()["logits"]
    for rows in (0, -1, slice(1, 6, 2), slice(5, 99), slice(0), [6, 0, 0], [], torch.tensor([3, 1]), Y == 1):
        assert_close(column[rows], expected[rows])
    with pytest.raises(IndexError, match="rows alone"):
        column[:6, 0]
    assert_close(torch.stack(list(column)), expected)
    assert_close(column[::-1], expected.flip(0))
    assert_close(next(iter(DataLoader(pickle.loads(pickle.dumps(column)), 7))), expected)
    Path("out/pass-00000/rank-0-00000.safetensors").unlink()
    assert_close(load_activations("out")["logits"][2:], expected[2:])


def test_the_reader_names_what_there_is():
    with pytest.raises(FileNotFoundError, match="holds no capture"):
        load_activations("out")
    captured(Net(), loader())
    for options, message in [
        ({"stage": "valid"}, "'validate'"),
        ({"epoch": 3}, r"\[0\]"),
        ({"dataloader_idx": 1}, "1 "),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            load_activations("out", **options)
    with pytest.raises(KeyError, match="Did you mean 'logits'"):
        load_activations("out")["logit"]


def write_fixture(setup):
    model = Runs(lambda self, batch: batch[:, None] * torch.tensor([1.0, 0.5]))
    callback = SaveLogits("capture-v1", dtype=torch.float16, labels=lambda batch: batch % 2)
    setup.trainer(callbacks=[callback]).validate(model, DataLoader(range(5), 2, sampler=[4, 2, 0, 1, 3]))


def test_format_version_1_stays_readable_and_a_newer_one_is_refused():
    """The folder is what `Setup("ddp", 2).run(write_fixture)` wrote. Never write it again."""
    shutil.copytree(FIXTURES / "capture-v1", "out")
    expected = {"logits": torch.tensor([[i, i / 2] for i in range(5)]).half(), "labels": torch.arange(5) % 2}
    torch.testing.assert_close(read("out", "validate", 0), expected)
    Path("out/pass-00000/index.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(ConfigurationError, match="format version 2"):
        load_activations("out")


# Memory, CUDA and the example


def peak_mib(batches):
    model = Runs(lambda self, batch: self.f(torch.ones(1, 2**18)), f=nn.Identity())
    trainer(callbacks=[SaveActivations("out", "f")]).validate(model, DataLoader(range(batches)))
    assert load_activations("out")["f"][batches - 1].sum() == 2**18
    shutil.rmtree("out")
    return peak_resident_mib()


@needs_proc
def test_peak_memory_is_the_same_for_20_and_200_batches_of_1_mb():
    [few], [many] = run_ranks(1, peak_mib, 20), run_ranks(1, peak_mib, 200)
    assert many - few < 32  # two chunks and the writer's copy, if the disk lags; holding everything would add 180


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_outputs_are_copied_without_waiting_for_the_device():
    def step(self, batch):
        torch.cuda._sleep(10**8)  # so that the writer gets the batch before the copy has happened
        torch.cuda.set_sync_debug_mode("error")
        try:
            self.f(batch[0]).zero_()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    callback = SaveActivations("out", "f", dtype=torch.float16, labels=1, chunk_bytes=1)
    L.Trainer(accelerator="cuda", devices=1, logger=False, callbacks=[callback]).validate(
        Runs(step, f=nn.Identity()), loader()
    )
    torch.testing.assert_close(read("out"), {"f": X.half(), "labels": Y})


def test_the_student_of_the_example_learns_from_the_files(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["distill.py", "--accelerator=cpu", "--epochs=6"])
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that what the example sets is undone
    runpy.run_path(str(EXAMPLES / "distill.py"), run_name="__main__")
    assert float(re.search(r"Student accuracy: (\S+)", capsys.readouterr().out)[1]) > 0.85
    assert len(load_activations("lightning_logs/teacher_logits")["logits"]) == 1440
