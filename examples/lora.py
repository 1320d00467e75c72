"""A LoRA fine-tune of a pretrained language model, on a text file that is streamed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import keepbest


class Blocks(torch.utils.data.IterableDataset[Tensor]):
    """A file's tokens in blocks of one length. With its state, a resume seeks to where it was."""

    def __init__(self, file: Path, tokenizer: Any, length: int, limit: int | None) -> None:
        self.file, self.tokenizer, self.length, self.limit = file, tokenizer, length, limit
        self.offset, self.given, self.tokens = 0, 0, list[int]()

    def __iter__(self) -> Iterator[Tensor]:
        with self.file.open("rb") as lines:
            lines.seek(self.offset)
            while self.given != self.limit:
                if len(self.tokens) >= self.length:
                    block, self.tokens = self.tokens[: self.length], self.tokens[self.length :]
                    self.given += 1  # Before the yield: the state is asked for while this waits there.
                    yield torch.tensor(block)
                elif line := lines.readline():
                    self.offset += len(line)
                    self.tokens += self.tokenizer(line.decode("utf-8-sig"), add_special_tokens=False).input_ids
                else:
                    break

    def state_dict(self) -> dict[str, Any]:
        return {"offset": self.offset, "tokens": self.tokens, "given": self.given}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.offset, self.tokens, self.given = state["offset"], list(state["tokens"]), state["given"]


class Lora(keepbest.Recipe):
    class Params(keepbest.Params):
        data: Path
        files: dict[str, str] = {"train": "train.txt", "val": "valid.txt", "test": "test.txt"}
        scored_blocks: int | None = None  # Of the other splits, to make validation quick.
        base: str = "distilbert/distilgpt2"  # A name on the Hugging Face Hub, or a folder.
        length: int = 128
        rank: int = 8
        lr: float = 1e-3

    def setup(self, run: keepbest.Run) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(self.params.base)
        base = AutoModelForCausalLM.from_pretrained(self.params.base)
        settings = LoraConfig(task_type="CAUSAL_LM", r=self.params.rank, lora_alpha=2 * self.params.rank)
        self.model = run.prepare(get_peft_model(base, settings))

    def setup_training(self, run: keepbest.Run) -> None:
        self.optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], self.params.lr)
        self.scheduler = get_linear_schedule_with_warmup(self.optimizer, run.total_steps // 10, run.total_steps)

    def dataset(self, split: str) -> Blocks:
        limit = None if split == "train" else self.params.scored_blocks
        return Blocks(self.params.data / self.params.files[split], self.tokenizer, self.params.length, limit)

    def train_step(self, batch: Tensor) -> dict[str, Any]:
        loss = self.losses(batch).mean()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()
        return {"loss": loss}

    def eval_step(self, batch: Tensor) -> dict[str, Any]:
        return {"loss": self.losses(batch).mean(1)}  # Blocks are of one length, so this is the loss per token.

    def losses(self, tokens: Tensor) -> Tensor:
        logits = self.model(input_ids=tokens[:, :-1], use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none").view(len(tokens), -1)
