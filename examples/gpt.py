"""Train a small character-level GPT, and print a sample of what it writes.

python examples/gpt.py
python examples/gpt.py --devices 2 --strategy ddp
python examples/gpt.py --text my_book.txt --max-steps 5000
python examples/gpt.py --offload-to scratch --layers 48 --width 768
"""

import argparse
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import fulmen as L

CONTEXT = 64  # characters that the model sees at once
HEAD_WIDTH = 32
VALIDATION_SHARE = 0.1


class Block(nn.Module):
    """Causal self-attention and then an MLP, each added to its input."""

    def __init__(self, width, dropout):
        super().__init__()
        self.head_width = HEAD_WIDTH
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width, bias=False)
        self.attention_output = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        heads = self.query_key_value(self.attention_norm(x)).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(*heads.chunk(3, dim=1), is_causal=True)
        x = x + self.dropout(self.attention_output(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(x))


class GPT(L.LightningModule):
    def __init__(self, alphabet, layers, width, dropout, max_steps, lr=4e-3):
        super().__init__()
        self.save_hyperparameters()  # so that a checkpoint alone can rebuild the model and decode its output
        self.characters = nn.Embedding(len(alphabet), width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, len(alphabet), bias=False)
        self.head.weight = self.characters.weight
        self.reset_parameters()

    def reset_parameters(self):
        # The embedding is also the head, so its default scale of 1 would start with huge logits.
        nn.init.normal_(self.characters.weight, std=self.hparams.width**-0.5)
        nn.init.normal_(self.positions.weight, std=self.hparams.width**-0.5)

    def forward(self, tokens):
        x = self.characters(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))

    def loss(self, batch):
        tokens, following = batch
        return F.cross_entropy(self(tokens).flatten(0, 1).float(), following.flatten())

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), prog_bar=True)

    def configure_optimizers(self):
        groups = [
            {"params": [parameter for parameter in self.parameters() if parameter.ndim > 1], "weight_decay": 0.1},
            {"params": [parameter for parameter in self.parameters() if parameter.ndim <= 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, lr=self.hparams.lr, betas=(0.9, 0.99))
        steps = self.hparams.max_steps

        def warm_up_then_cosine(step):
            return min(1, (step + 1) / (0.05 * steps)) * (0.55 + 0.45 * math.cos(math.pi * step / steps))

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_then_cosine)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    @torch.no_grad()
    def write(self, prompt, length, temperature=0.7):
        alphabet = self.hparams.alphabet
        tokens = encode(prompt, alphabet).to(self.device)
        for _ in range(length):
            logits = self(tokens[None, -CONTEXT:])[0, -1]
            tokens = torch.cat([tokens, torch.multinomial(F.softmax(logits / temperature, dim=0), 1)])
        return "".join(alphabet[token] for token in tokens.tolist())


class Passages(Dataset):
    """A text in pieces of CONTEXT characters, each with the character that follows every position."""

    def __init__(self, tokens):
        self.tokens = tokens

    def __len__(self):
        return (len(self.tokens) - 1) // CONTEXT

    def __getitem__(self, index):
        passage = self.tokens[index * CONTEXT : (index + 1) * CONTEXT + 1]
        return passage[:-1], passage[1:]


def encode(text, alphabet):
    numbers = {character: number for number, character in enumerate(alphabet)}
    return torch.tensor([numbers[character] for character in text])


def split_passages(text, alphabet):
    """The data sets for training and, from the text's end, for validation."""
    tokens = encode(text, alphabet)
    split = len(tokens) - round(len(tokens) * VALIDATION_SHARE)
    return Passages(tokens[:split]), Passages(tokens[split:])


def read_text(path):
    if path is None:
        # Python's help pages quote each other, and a repeated paragraph would leak into the validation text.
        return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {path} as UTF-8 text: {error}")
    needed = math.ceil((CONTEXT + 1) / VALIDATION_SHARE)
    if len(text) < needed:
        sys.exit(f"{path} is too short: it has {len(text)} characters, and training needs at least {needed}.")
    return text


class GPTOnText(GPT):
    """The GPT together with its text, which settles the alphabet. gpt.yaml trains this."""

    def __init__(
        self,
        text: str | None = None,
        batch_size: int = 16,
        layers: int = 3,
        width: int = 96,
        dropout: float = 0.0,
        lr: float = 4e-3,
    ):
        content = read_text(text and Path(text))
        super().__init__("".join(sorted(set(content))), layers, width, dropout, max_steps=None, lr=lr)
        self.train_passages, self.validation_passages = split_passages(content, self.hparams.alphabet)

    def configure_optimizers(self):
        self.hparams.max_steps = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()

    def loader(self, passages, shuffle):
        return DataLoader(passages, math.ceil(self.hparams.batch_size / self.trainer.world_size), shuffle)

    def train_dataloader(self):
        return self.loader(self.train_passages, shuffle=True)

    def val_dataloader(self):
        return self.loader(self.validation_passages, shuffle=False)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text to learn (default: Python's help pages)")
    parser.add_argument("--accelerator", default="auto", help="cpu, cuda or mps")
    parser.add_argument("--devices", default="auto", help="how many GPUs, or processes on a CPU")
    parser.add_argument("--strategy", default="auto", help="such as ddp")
    parser.add_argument("--offload-to", type=Path, metavar="FOLDER", help="keep the model and its state on disk there")
    parser.add_argument("--precision", default="32-true", help="such as bf16-mixed")
    parser.add_argument("--max-steps", type=int, default=2000, help="updates in all (default: %(default)s)")
    parser.add_argument("--batch-size", type=int, default=16, help="over all devices together (default: %(default)s)")
    parser.add_argument("--layers", type=int, default=3, help="(default: %(default)s)")
    parser.add_argument("--width", type=int, default=96, help=f"a multiple of {HEAD_WIDTH} (default: %(default)s)")
    parser.add_argument("--dropout", type=float, default=0.0, help="(default: %(default)s)")
    parser.add_argument("--resume", metavar="CHECKPOINT", help="go on from a checkpoint of the same model and text")
    args = parser.parse_args()
    if min(args.max_steps, args.batch_size, args.layers, args.width) < 1 or args.width % HEAD_WIDTH:
        parser.error(f"counts and sizes must be positive, and --width a multiple of {HEAD_WIDTH}")
    if args.offload_to and args.strategy not in ("auto", "offload"):
        parser.error("--offload-to is a strategy of its own, so leave out --strategy")
    return args


def main():
    args = parse_arguments()
    text = read_text(args.text)
    alphabet = "".join(sorted(set(text)))
    train_passages, validation_passages = split_passages(text, alphabet)

    L.seed_everything(0)
    strategy = args.strategy
    if args.offload_to:
        strategy = L.strategies.OffloadStrategy(args.offload_to, offload_activations=True)
    with torch.device("meta" if args.offload_to else "cpu"):  # on the meta device the weights take no memory yet
        model = GPT(alphabet, args.layers, args.width, args.dropout, args.max_steps)
    trainer = L.Trainer(
        accelerator=args.accelerator,
        devices=args.devices,
        strategy=strategy,
        precision=args.precision,
        max_steps=args.max_steps,
        gradient_clip_val=1.0,
        val_check_interval=400,
        check_val_every_n_epoch=None,  # count those 400 batches across epochs
        log_every_n_steps=10,
    )
    # Each device takes its share of a batch, so that more devices give the same curve sooner.
    batch_size = math.ceil(args.batch_size / trainer.world_size)
    train = DataLoader(train_passages, batch_size, shuffle=True)
    validation = DataLoader(validation_passages, batch_size)

    trainer.fit(model, train, validation, ckpt_path=args.resume)
    path = Path(trainer.log_dir, "final.ckpt")
    trainer.save_checkpoint(path)
    [metrics] = trainer.validate(model, validation, verbose=False)

    if trainer.is_global_zero:
        # A checkpoint holds the whole model under every strategy, while `model` may hold only this rank's share.
        writer = model if args.offload_to else GPT.load_from_checkpoint(path)
        sample = writer.eval().write(prompt=text[:16], length=400)
        print(f"\n{sample}\n\nValidation loss: {metrics['val_loss']:.4f} nats a character\nSaved: {path}")


if __name__ == "__main__":
    main()
