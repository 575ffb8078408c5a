"""An ordinary module, and modules and data with one planted mistake each, for `Trainer.check`."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import fulmen as L


def samples(count=96):
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(count, 5, 6, generator=generator), torch.randint(3, (count,), generator=generator))


def loader(count=96, **options):
    return DataLoader(samples(count), batch_size=8, **options)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.dropout = nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.3)

    def forward(self, x):
        return x + self.dropout(self.norm(self.linear(x)).tanh())


class Ordinary(L.Module):
    """With dropout, noise, BatchNorm after a bias, Adam and a schedule."""

    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(6, 3)

    def features(self, x):
        return self.blocks(x.mean(1))

    def forward(self, x):
        return self.head(self.features(x))

    def loss(self, x, y):
        return F.cross_entropy(self(x), y)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = self.loss(x + 0.1 * torch.randn_like(x), y)
        self.log("loss", loss)
        self.last_loss = loss.detach()
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01 * self.trainer.world_size)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Validated(Ordinary):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))


class NoReturn(Ordinary):
    def training_step(self, batch, batch_idx):
        self.loss(*batch)


class OtherParameters(Ordinary):
    def configure_optimizers(self):
        return torch.optim.SGD(nn.Linear(6, 3).parameters(), lr=0.1)


class DetachedLoss(Ordinary):
    def loss(self, x, y):
        return super().loss(x, y).detach()


class RewrappedLoss(Ordinary):
    def loss(self, x, y):
        return torch.tensor(super().loss(x, y).item(), requires_grad=True)


class DetachedFeatures(Ordinary):
    def features(self, x):
        return super().features(x).detach()


class ForgottenHead(Ordinary):
    def configure_optimizers(self):
        return torch.optim.SGD(self.blocks.parameters(), lr=0.1)


class PlainList(Ordinary):
    def __init__(self):
        super().__init__()
        self.extra = [nn.Linear(6, 6)]

    def features(self, x):
        return self.extra[0](super().features(x))


class CountsSteps(Ordinary):
    steps = 0

    def loss(self, x, y):
        self.steps += 1
        return super().loss(x, y) * min(1, self.steps / 100)


class NoBuffer(Ordinary):
    def __init__(self):
        super().__init__()
        self.centre = torch.zeros(6)

    def features(self, x):
        features = super().features(x)
        shifted = features - self.centre
        self.centre = 0.9 * self.centre + 0.1 * features.detach().mean(0)
        return shifted


class Decay(L.Callback):
    """It has no state_dict."""

    def __init__(self):
        self.factor = 1.0

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.factor *= 0.99
        with torch.no_grad():
            pl_module.head.weight.mul_(self.factor)


class ForgetfulCallback(Ordinary):
    def configure_callbacks(self):
        return Decay()


class SoftmaxOverBatch(Ordinary):
    def loss(self, x, y):
        return F.nll_loss(self(x).log_softmax(dim=0), y)


class NotBatchFirst(Ordinary):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(6, 6)

    def features(self, x):
        return super().features(self.rnn(x)[0])


class AttentionOverBatch(Ordinary):
    def features(self, x):
        features = super().features(x)
        return (features @ features.T).softmax(-1) @ features


class ViewForTranspose(Ordinary):
    def features(self, x):
        return self.blocks(x.view(5, len(x), 6).mean(0))


class SummedLoss(Ordinary):
    def loss(self, x, y):
        return F.cross_entropy(self(x), y, reduction="sum")


class Broadcasts(Ordinary):
    def loss(self, x, y):
        return (self(x)[:, :1] - y).square().mean()


class Misspelt(Ordinary):
    def on_train_epoch_ends(self):
        pass


class Raises(Ordinary):
    def loss(self, x, y):
        return F.cross_entropy(self(x[..., :4]), y)


class Manual(Ordinary):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(*batch))
        self.clip_gradients(self.optimizers(), 0.5)
        self.finish()

    def finish(self):
        self.optimizers().step()


class NeverSteps(Manual):
    def finish(self):
        pass


class RankDependent(Ordinary):
    def loss(self, x, y):
        return super().loss(x, y) + self.global_rank * self.head.weight.square().sum()


class Unsplit(IterableDataset):
    def __iter__(self):
        return iter(samples())


class SumsGradients(L.strategies.DistributedStrategy):
    """It forgets to divide by the number of ranks."""

    def backward(self, loss, scale, run, last):
        super().backward(loss, scale, run, last)
        if last:
            self.mesh.data.sum_tensors([parameter.grad for parameter in self.module.parameters()])


# Not mistakes


class Mixup(Ordinary):
    def loss(self, x, y):
        share, order = torch.rand(()) / 2 + 0.25, torch.randperm(len(x))
        logits = self(share * x + (1 - share) * x[order])
        return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y[order])


class Contrastive(Ordinary):
    def others(self, features):
        return features

    def loss(self, x, y):
        first, second = F.normalize(self(x)), F.normalize(self(x.flip(2)))
        return F.cross_entropy(first @ self.others(second).T, torch.arange(len(x)))


class ContrastiveOverRanks(Contrastive):
    def others(self, features):
        return self.all_gather(features, sync_grads=True).reshape(-1, 3)
