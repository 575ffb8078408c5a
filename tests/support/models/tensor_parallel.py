"""Small models with plans for tensor parallel, and a plain loop to compare them with."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor.parallel import ParallelStyle
from torch.utils.data import DataLoader, TensorDataset

import fulmen as L
from support.matrix import Setup, assert_close, weights

PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
CLIP = 0.5


class Nothing(ParallelStyle):
    def _apply(self, module, device_mesh):
        return module


class SplitsEveryLinear(L.strategies.ModelParallelStrategy):
    """With a plan that fits any model."""

    @property
    def plan(self):
        names = {name: layer for name, layer in self.module.named_modules() if type(layer) is nn.Linear}
        prefix = 2 if type(self.module) is nn.ModuleList else 0
        return {
            name[prefix:]: "rowwise_split_input" if layer.in_features % 2 == 0 else "colwise_gather_output"
            for name, layer in names.items()
            if layer.in_features % 2 == 0 or layer.out_features > 1
        } or {"": Nothing()}

    @plan.setter
    def plan(self, _):
        pass


class Block(nn.Module):
    def __init__(self, width=4, middle=None):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width)
        self.middle = middle() if middle else nn.GELU()
        self.down = nn.Linear(2 * width, width)
        self.dropout = nn.Dropout(0.0)

    def forward(self, x):
        return x + self.dropout(self.down(self.middle(self.up(self.norm(x)))))


class Net(L.Module):
    def __init__(self, width=4, middle=None, optimizer=None, seed=0):
        super().__init__()
        if seed is not None:
            torch.manual_seed(seed)
        self.embedding = nn.Embedding(7, width)
        self.blocks = nn.ModuleList(Block(width, middle) for _ in range(2))
        self.head = nn.Linear(width, 7)
        self.make_optimizer = optimizer or sgd

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]).flatten(0, 1), batch[1].flatten())

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.5, weight_decay=0.01)


def loader(samples=25, batch_size=2, length=4):
    tokens = torch.randint(7, (samples, length + 1), generator=torch.Generator().manual_seed(samples))
    return DataLoader(TensorDataset(tokens[:, :-1], tokens[:, 1:]), batch_size)


def plain_loop(module, batches, data_ranks=1, epochs=1, after_step=lambda: None):
    """Trains `module` on each `data_ranks` batches together, with clipping. Returns its weights."""
    optimizer, batches = module.configure_optimizers(), list(batches)
    for _ in range(epochs):
        for start in range(0, len(batches), data_ranks):
            window = batches[start : start + data_ranks]
            optimizer.zero_grad()
            for batch in window:
                (module.loss(batch) * len(batch[0]) / sum(len(other[0]) for other in window)).backward()
            nn.utils.clip_grad_norm_(module.parameters(), CLIP)
            optimizer.step()
            after_step()
    return module.state_dict()


class Mesh:
    """Trainers on `data` x 2 processes."""

    def __init__(self, data, sharded):
        self.data, self.sharded = data, sharded

    def strategy(self, **options):
        return L.strategies.ModelParallelStrategy(
            **{"tensor_parallel_size": 2, "plan": PLAN, "sharded": self.sharded, **options}
        )

    def trainer(self, strategy=None, **options):
        return Setup(strategy or self.strategy(), 2 * self.data).trainer(**{"gradient_clip_val": CLIP, **options})

    def compare(self, make, strategy=None, tolerance=1e-5, **options):
        """Trains `make()` here and in a plain loop."""
        trainer, module = self.trainer(strategy, **options), make()
        trainer.fit(module, loader())
        assert_close(weights(trainer), dict(plain_loop(make(), loader(), self.data)), tolerance)
        return module
