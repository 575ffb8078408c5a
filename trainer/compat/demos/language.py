"""Two small language models, and the text that they learn."""

from collections.abc import Iterator, Sized
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from fulmen.module import Module

_URL = "https://raw.githubusercontent.com/pytorch/examples/main/word_language_model/data/wikitext-2/train.txt"
#: The number of different words in that text.
_WORDS = 33278


class WikiText2(Dataset[tuple[Tensor, Tensor]]):
    """Runs of `block_size` words, each with the run that begins one word later."""

    def __init__(self, data_dir: str | Path = "data", block_size: int = 35, download: bool = True) -> None:
        self.path = Path(data_dir, "wikitext-2.txt")
        self.block_size = block_size
        if download and not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(_URL, str(self.path))
        with self.path.open(encoding="utf-8") as lines:
            words = [word for line in lines for word in (*line.split(), "<eos>")]
        self.dictionary = {word: number for number, word in enumerate(dict.fromkeys(words))}
        self.vocab_size = len(self.dictionary)
        self.data = torch.tensor([self.dictionary[word] for word in words])

    def __len__(self) -> int:
        return len(self.data) // self.block_size - 1

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        run = self.data[index * self.block_size :][: self.block_size + 1]
        return run[:-1], run[1:]


class SequenceSampler(Sampler[list[int]]):
    """Batches in which each row goes on where the same row of the last batch ended."""

    def __init__(self, dataset: Sized, batch_size: int) -> None:
        self.dataset, self.batch_size = dataset, batch_size

    def __len__(self) -> int:
        return len(self.dataset) // self.batch_size

    def __iter__(self) -> Iterator[list[int]]:
        return iter(torch.arange(len(self) * self.batch_size).view(self.batch_size, len(self)).T.tolist())


class Transformer(nn.Module):
    """An encoder and a decoder. It returns log-probabilities, with one row for each word of `target`."""

    def __init__(
        self,
        vocab_size: int = _WORDS,
        ninp: int = 200,
        nhead: int = 2,
        nhid: int = 200,
        nlayers: int = 2,
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        self.vocab_size, self.ninp = vocab_size, ninp
        self.embedding = nn.Embedding(vocab_size, ninp)
        self.dropout = nn.Dropout(dropout)
        self.transformer = nn.Transformer(ninp, nhead, nlayers, nlayers, nhid, dropout, batch_first=True)
        self.decoder = nn.Linear(ninp, vocab_size)

    def forward(self, inputs: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            mask = nn.Transformer.generate_square_subsequent_mask(target.size(1), target.device)
        states = self.transformer(self._embed(inputs), self._embed(target), tgt_mask=mask)
        return self.decoder(states).flatten(0, 1).log_softmax(1)

    def _embed(self, words: Tensor) -> Tensor:
        """Word vectors, plus sines and cosines of the position."""
        vectors = self.embedding(words) * self.ninp**0.5
        columns = torch.arange(self.ninp, device=words.device)
        positions = torch.arange(words.size(1), device=words.device)
        angles = torch.outer(positions, 10000.0 ** (-(columns // 2 * 2) / self.ninp))
        return self.dropout(vectors + torch.where(columns % 2 == 0, angles.sin(), angles.cos()).to(vectors.dtype))


class SimpleLSTM(nn.Module):
    """Returns log-probabilities, with one row for each word, and its next state."""

    def __init__(
        self, vocab_size: int = _WORDS, ninp: int = 512, nhid: int = 512, nlayers: int = 4, dropout: float = 0.2
    ) -> None:
        super().__init__()
        self.vocab_size = vocab_size
        self.encoder = nn.Embedding(vocab_size, ninp)
        self.rnn = nn.LSTM(ninp, nhid, nlayers, batch_first=True, dropout=dropout)
        self.decoder = nn.Linear(nhid, vocab_size)
        self.drop = nn.Dropout(dropout)
        for layer in (self.encoder, self.decoder):
            nn.init.uniform_(layer.weight, -0.1, 0.1)
        nn.init.zeros_(self.decoder.bias)

    def init_hidden(self, batch_size: int) -> tuple[Tensor, Tensor]:
        zeros = self.decoder.bias.new_zeros(self.rnn.num_layers, batch_size, self.rnn.hidden_size)
        return zeros, zeros.clone()

    def forward(self, input: Tensor, hidden: Any = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        states, hidden = self.rnn(self.drop(self.encoder(input)), hidden)
        return self.decoder(self.drop(states)).flatten(0, 1).log_softmax(1), hidden


class _LearnsWikiText(Module):
    learning_rate: float

    def prepare_data(self) -> None:
        WikiText2()

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), self.learning_rate)


class LightningTransformer(_LearnsWikiText):
    learning_rate = 0.1

    def __init__(self, vocab_size: int = _WORDS) -> None:
        super().__init__()
        self.model = Transformer(vocab_size)

    def forward(self, inputs: Tensor, target: Tensor) -> Tensor:
        return self.model(inputs, target)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        return nn.functional.nll_loss(self(*batch), batch[1].flatten())

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(WikiText2())


class LightningLSTM(_LearnsWikiText):
    """Carries its state from one batch to the next, and cuts the gradient between them."""

    learning_rate = 20.0

    def __init__(self, vocab_size: int = _WORDS) -> None:
        super().__init__()
        self.model = SimpleLSTM(vocab_size)
        self.hidden: tuple[Tensor, ...] | None = None

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        output, hidden = self.model(batch[0], self.hidden)
        self.hidden = tuple(part.detach() for part in hidden)
        self.log("train_loss", loss := nn.functional.nll_loss(output, batch[1].flatten()), prog_bar=True)
        return loss

    def on_train_epoch_end(self) -> None:
        self.hidden = None

    def train_dataloader(self) -> DataLoader[Any]:
        text = WikiText2()
        return DataLoader(text, batch_sampler=SequenceSampler(text, batch_size=20))
