"""What SaveActivations and SaveLogits capture, against plain forward passes."""

import pickle
import re
import warnings
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

import fulmen as L
from fulmen.callbacks import ModelCheckpoint, SaveActivations, SaveLogits, load_activations
from fulmen.strategies import Strategy
from support.matrix import assert_close, setups, weights
from support.models.capture import (
    ALL,
    DATA,
    Block,
    Net,
    Runs,
    X,
    Y,
    assert_nothing_is_left,
    captured,
    check,
    loader,
    plain,
    read,
    trainer,
)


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
