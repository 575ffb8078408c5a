"""The network and the data that real DeepSpeed has trained on, for the fixtures. Nothing here is drawn at random."""

import torch
from torch import nn

RANKS, MICRO_BATCH, UPDATES, SAVED_AFTER = 2, 2, 8, 4
#: DeepSpeed's schedules, with their arguments, whose rates are recorded.
SCHEDULES = [
    ("WarmupLR", {"warmup_min_lr": 0.1, "warmup_max_lr": 0.5, "warmup_num_steps": 4}),
    ("WarmupLR", {"warmup_num_steps": 1, "warmup_type": "linear"}),
    ("WarmupDecayLR", {"total_num_steps": 7, "warmup_num_steps": 3, "warmup_type": "linear"}),
    ("WarmupCosineLR", {"total_num_steps": 8, "warmup_num_steps": 3, "warmup_min_ratio": 0.1, "cos_min_ratio": 0.2}),
]
#: Updates that overflow, and the `fp16` sections whose loss scales are recorded over them.
OVERFLOWS = [bool(int(digit)) for digit in "0000000101000000011111110100100000"]
LOSS_SCALES = [
    {"initial_scale_power": 5, "loss_scale_window": 3, "hysteresis": 2, "min_loss_scale": 8},
    {"initial_scale_power": 9, "loss_scale_window": 2, "hysteresis": 3, "consecutive_hysteresis": True},
    {"loss_scale": 128},
]


class Network(nn.Module):
    """It has tied weights, a frozen layer, buffers, and sizes that do not divide between two ranks."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 3)
        self.frozen = nn.Linear(3, 3).requires_grad_(False)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3)) for _ in range(2)))
        self.head = nn.Linear(3, 7)
        self.head.weight = self.embedding.weight
        self.register_buffer("offset", torch.tensor([0.25, -0.5, 0.125]))
        self.register_buffer("calls", torch.tensor(0))
        for number, parameter in enumerate(self.parameters()):
            parameter.data = (torch.arange(parameter.numel()) * 1.7 + number).sin().view_as(parameter)

    def forward(self, tokens):
        self.calls += 1
        hidden = self.frozen(self.embedding(tokens[:, :-1]))
        logits = self.head(self.blocks(hidden + self.offset.to(hidden.dtype)))
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def two_groups(network):
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    groups = [{"params": [parameter for parameter in trained if parameter.dim() == dim]} for dim in (2, 1)]
    groups[1]["weight_decay"] = 0.0
    return torch.optim.AdamW(groups, lr=0.02, eps=1e-3, weight_decay=0.1)


def tokens(updates=UPDATES):
    """The samples of that many updates of ds_config.json."""
    return (torch.arange(updates * 8 * 4) ** 2 // 5 % 7).view(-1, 4)
