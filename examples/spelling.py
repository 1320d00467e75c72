"""Generation: spelling out a number in English, scored by BLEU against each of the ways to say it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchmetrics.text import BLEUScore

import keepbest

SMALL = ["", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
SMALL += ["thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"]
TENS = ["", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
WORDS = ["<end>", *SMALL[1:], *TENS[2:], "hundred", "thousand", "and"]
LONGEST = 8


def spellings(number: int) -> list[str]:
    """With and without "and", where that makes a difference."""
    thousands, hundreds, rest = number // 1000, number // 100 % 10, number % 100
    head = f"{SMALL[thousands]} thousand " * bool(thousands) + f"{SMALL[hundreds]} hundred " * bool(hundreds)
    tail = SMALL[rest] if rest < 20 else f"{TENS[rest // 10]} {SMALL[rest % 10]}"
    return [f"{head}{link}{tail}".strip() for link in ["", "and "][: 1 + bool(head and tail)]]


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.digits, self.words = nn.Embedding(10, 32), nn.Embedding(len(WORDS), 32)
        self.memory, self.out = nn.GRU(160, 128, batch_first=True), nn.Linear(128, len(WORDS))

    def forward(self, digits: Tensor, said: Tensor) -> Tensor:
        """The logits of the first word, and of the word after each of those `said`."""
        words = self.words(F.pad(said, (1, 0)))
        number = self.digits(digits).flatten(1)[:, None].expand(-1, words.shape[1], -1)
        logits: Tensor = self.out(self.memory(torch.cat([number, words], 2))[0])
        return logits


class Speller(keepbest.Recipe):
    class Params(keepbest.Params):
        lr: float = 5e-3

    def setup(self, run: keepbest.Run) -> None:
        self.model = run.prepare(Decoder())

    def setup_training(self, run: keepbest.Run) -> None:
        self.optimizer = torch.optim.AdamW(self.model.parameters(), self.params.lr)

    def dataset(self, split: str) -> list[dict[str, Any]]:
        numbers = (torch.randperm(9999) + 1).split([200, 500, 500, 8799])[["train", "val", "test"].index(split)]
        return [{"number": number, "references": spellings(number)} for number in numbers.tolist()]

    def collate(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        """A row to predict has no references."""
        references = [row.get("references", [""]) for row in rows]
        words = [torch.tensor([*map(WORDS.index, some[0].split()), 0]) for some in references]
        digits = torch.tensor([[*map(int, f"{row['number']:04}")] for row in rows])
        return {"digits": digits, "words": pad_sequence(words, True, -100), "references": references}

    def train_step(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        loss = self.losses(batch).sum() / (batch["words"] >= 0).sum()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss}

    def metrics(self, split: str) -> dict[str, Any]:
        return {"bleu": BLEUScore()}

    def eval_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        texts = self.predict_step(batch)["text"]
        return {
            "loss": (self.losses(batch), (batch["words"] >= 0).sum(1)),
            "exact": [text in some for text, some in zip(texts, batch["references"], strict=True)],
            "bleu": (texts, batch["references"]),
        }

    def predict_step(self, batch: dict[str, Any]) -> dict[str, list[str]]:
        said = batch["digits"][:, :0]
        for _ in range(LONGEST):
            said = torch.cat([said, self.model(batch["digits"], said)[:, -1:].argmax(2)], 1)
        return {"text": [" ".join(WORDS[word] for word in row).partition("<end>")[0].strip() for row in said.tolist()]}

    def losses(self, batch: dict[str, Any]) -> Tensor:
        logits = self.model(batch["digits"], batch["words"][:, :-1].clamp(min=0))
        return F.cross_entropy(logits.transpose(1, 2), batch["words"], reduction="none").sum(1)
