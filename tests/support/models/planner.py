"""Models whose memory goes to different things, for the planner."""

import torch
import torch.nn.functional as F
from torch import nn

import fulmen as L


class Net(L.Module):
    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]).flatten(0, -2), batch[1].flatten())
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Wide(Net):
    """Nearly all is model state."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.ReLU()) for _ in range(8)))

    def forward(self, x):
        return self.layers(x)

    def batch(self):
        return [torch.randn(8, 256), torch.randint(256, (8,))]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class GPT(Net):
    """Model state and activations are alike in size, and the largest weight is tied and outside the blocks."""

    def __init__(self, width=96, depth=4, words=1000):
        super().__init__()
        self.embed, self.head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))

    def batch(self):
        return [torch.randint(1000, (4, 32)), torch.randint(1000, (4, 32))]


class Convolutions(Net):
    """Nearly all is activations."""

    def __init__(self):
        super().__init__()
        block = lambda inputs: nn.Sequential(nn.Conv2d(inputs, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())  # noqa: E731
        self.blocks, self.head = nn.Sequential(block(3), *(block(16) for _ in range(7))), nn.Linear(16, 10)

    def forward(self, images):
        return self.head(self.blocks(images).mean((2, 3)))

    def batch(self):
        return [torch.randn(8, 3, 24, 24), torch.randint(10, (8,))]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


class TwoOptimizers(Wide):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                self.manual_backward(super().training_step(batch, batch_idx))
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(half.parameters()) for half in (self.layers[:4], self.layers[4:])]


class TakingTurns(Wide):
    """As a cascade does. The first step is the smaller one."""

    def forward(self, x):
        return self.layers[2:](x) if self.global_step % 2 else self.layers[:2](x)


MLP_PLAN = {"blocks.*.0": "colwise", "blocks.*.2": "rowwise"}


class Expanding(Net):
    """Most of its activations are inside the blocks, where `MLP_PLAN` splits them."""

    def __init__(self):
        super().__init__()
        block = lambda: nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 64))  # noqa: E731
        self.blocks = nn.Sequential(*(block() for _ in range(4)))

    def forward(self, x):
        return self.blocks(x)

    def batch(self):
        return [torch.randn(256, 64), torch.randint(64, (256,))]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)
