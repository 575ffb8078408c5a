"""A small classifier, its samples, and the comparison of captured rows with a plain forward pass."""

import pickle
import threading

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import fulmen as L
from fulmen.callbacks import SaveActivations, SaveLogits, load_activations
from support.matrix import Setup, assert_close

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


# Text


def corpus(count=13, seed=0, vocabulary=20, longest=9):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, longest + 1, (count,), generator=generator).tolist()
    return [torch.randint(1, vocabulary, (length,), generator=generator) for length in lengths]


TEXTS = corpus()


def pad(texts, side="right", value=0):
    """The tokens and their mask."""
    masks = [torch.ones_like(text) for text in texts]
    return pad_sequence(texts, True, value, side), pad_sequence(masks, True, 0, side)


class Tagger(L.Module):
    """A token's logits depend on that token alone, so padding on either side leaves them as they are."""

    def __init__(self, vocabulary=20, seed=1, step=None):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.head = nn.Embedding(vocabulary, 4), nn.Linear(4, vocabulary)
        self.blocks = nn.ModuleList([Block(), Block(), Block()])
        self.step, self.steps = step, 0

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)

    def predict_step(self, batch, batch_idx):
        self.steps += 1
        return self(batch[0]) if self.step is None else self.step(self, batch)

    validation_step = predict_step


@torch.no_grad()
def logits_of(texts, vocabulary=20):
    model = Tagger(vocabulary)
    return [model(torch.as_tensor(text)) for text in texts]


def teach(data=TEXTS, collate_fn=pad, step=None, batch_size=4, vocabulary=20, **options):
    """The rows that SaveLogits stores with these options."""
    batches = data if isinstance(data, DataLoader) else DataLoader(data, batch_size, collate_fn=collate_fn)
    capturing = trainer(callbacks=[SaveLogits("out", **options)])
    capturing.predict(Tagger(vocabulary, step=step), batches, return_predictions=False)
    return load_activations("out")
