"""A character-level language model, with warm-up, clipping, accumulation and sampled text."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import keepbest

SPLITS = {"train": (0, 0.9), "val": (0.9, 0.95), "test": (0.95, 1)}


class Transformer(nn.Module):
    def __init__(self, alphabet: int, length: int, width: int, layers: int) -> None:
        super().__init__()
        self.characters, self.positions = nn.Embedding(alphabet, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, alphabet))

    def forward(self, text: Tensor) -> Tensor:
        hidden = self.characters(text) + self.positions.weight[: text.shape[1]]
        mask = nn.Transformer.generate_square_subsequent_mask(text.shape[1], text.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits: Tensor = self.out(hidden)
        return logits


class Characters(keepbest.Recipe):
    class Params(keepbest.Params):
        data: Path  # A text file in UTF-8.
        length: int = 64
        width: int = 96
        layers: int = 3
        lr: float = 4e-3
        warm_up: int = 100
        clip: float = 1.0
        parts: int = 2  # Of each batch. More of them take less memory, and give the same gradient.
        prompt: str = "The "

    def setup(self, run: keepbest.Run) -> None:
        self.alphabet = sorted({*self.params.data.read_text("utf-8-sig"), *self.params.prompt})
        self.model = run.prepare(
            Transformer(len(self.alphabet), self.params.length, self.params.width, self.params.layers)
        )

    def setup_training(self, run: keepbest.Run) -> None:
        def share_of_lr(done: int) -> float:
            cosine = 0.55 + 0.45 * math.cos(math.pi * done / run.total_steps)
            return float(min((done + 1) / max(self.params.warm_up, 1), 1) * cosine)

        self.optimizer = torch.optim.AdamW(self.model.parameters(), self.params.lr, (0.9, 0.95))
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, share_of_lr)

    def encoded(self, text: str) -> Tensor:
        numbers = {character: number for number, character in enumerate(self.alphabet)}
        return torch.tensor([numbers[character] for character in text])

    def dataset(self, split: str) -> TensorDataset:
        text = self.params.data.read_text("utf-8-sig")
        start, stop = (int(share * len(text)) for share in SPLITS[split])
        blocks = self.encoded(text[start:stop]).unfold(0, self.params.length + 1, self.params.length)
        return TensorDataset(blocks[:, :-1], blocks[:, 1:])

    def train_step(self, batch: tuple[Tensor, Tensor]) -> dict[str, Any]:
        loss = torch.zeros((), device=self.run.device)
        for part, share in self.run.accumulate(batch, self.params.parts):
            (part_loss := share * self.losses(part).mean()).backward()
            loss += part_loss.detach()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), self.params.clip)
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()
        return {"loss": loss, "gradient_norm": norm}  # As tensors, so that a GPU is not waited for.

    def eval_step(self, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        return {"loss": self.losses(batch)}

    def losses(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return F.cross_entropy(self.model(batch[0]).transpose(1, 2), batch[1], reduction="none").mean(1)

    def after_validation(self, metrics: Mapping[str, float]) -> None:
        embeddings = next(self.model.parameters())
        self.run.log({"sample": self.sample(200), "embeddings": keepbest.Histogram(embeddings)})

    @torch.no_grad()
    def sample(self, count: int) -> str:
        """With a generator of its own, so that training does not depend on when it samples."""
        generator = torch.Generator(self.run.device).manual_seed(0)
        text = self.encoded(self.params.prompt).to(self.run.device)
        self.model.eval()
        for _ in range(count):
            chances = (self.model(text[None, -self.params.length :])[0, -1] / 0.8).softmax(0)
            text = torch.cat([text, torch.multinomial(chances, 1, generator=generator)])
        self.model.train()
        return "".join(self.alphabet[number] for number in text.tolist())
