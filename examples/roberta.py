"""A RoBERTa masked language model, from scratch, on text files read through Ray Data."""

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoTokenizer, RobertaConfig, RobertaForMaskedLM, get_linear_schedule_with_warmup

import keepbest

IGNORED = -100


class MaskedLM(keepbest.Recipe):
    class Params(keepbest.Params):
        data: Path
        files: dict[str, str] = {"train": "train.txt", "val": "valid.txt", "test": "test.txt"}  # Or folders of them.
        scored_blocks: int | None = None  # Per file of the other splits, to make validation quick.
        tokenizer: str = "FacebookAI/roberta-base"
        length: int = 128
        width: int = 768
        layers: int = 12
        lr: float = 5e-4
        accumulate: int = 2
        bf16: bool = True

    @classmethod
    def ray_dataset(cls, params: Any, split: str) -> Any:
        import ray.data

        def blocks(file: dict[str, Any]) -> Iterator[dict[str, Any]]:
            tokenizer = AutoTokenizer.from_pretrained(params.tokenizer)
            tokens = tokenizer(file["bytes"].decode("utf-8-sig"), add_special_tokens=False, verbose=False).input_ids
            size = params.length - 2
            for start in range(0, len(tokens), size)[: None if split == "train" else params.scored_blocks]:
                block = [tokenizer.bos_token_id, *tokens[start : start + size], tokenizer.eos_token_id]
                yield {"id": f"{Path(file['path']).name}:{start}", "tokens": np.array(block)}

        rows = ray.data.read_binary_files(str(params.data / params.files[split]), include_paths=True).flat_map(blocks)
        return rows.random_shuffle(seed=0) if split == "train" else rows

    def setup(self, run: keepbest.Run) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(self.params.tokenizer)
        config = RobertaConfig(
            vocab_size=len(self.tokenizer),
            max_position_embeddings=self.params.length + 2,
            hidden_size=self.params.width,
            intermediate_size=4 * self.params.width,
            num_hidden_layers=self.params.layers,
            num_attention_heads=max(1, self.params.width // 64),
        )
        self.model = run.prepare(RobertaForMaskedLM(config))  # Its input and output embeddings are tied.

    def setup_training(self, run: keepbest.Run) -> None:
        self.optimizer = torch.optim.AdamW(self.model.parameters(), self.params.lr, (0.9, 0.98))
        self.scheduler = get_linear_schedule_with_warmup(self.optimizer, run.total_steps // 10, run.total_steps)

    def collate(self, examples: list[Any]) -> dict[str, Tensor]:
        """Training draws new masks at every step. A scored row's mask depends on its id alone."""
        inputs = torch.full((len(examples), self.params.length), self.tokenizer.pad_token_id)
        labels = torch.full_like(inputs, IGNORED)
        for row, example in enumerate(examples):
            tokens = torch.as_tensor(example["tokens"])
            fixed = None if self.model.training else torch.Generator().manual_seed(zlib.crc32(example["id"].encode()))
            masked = 1 + torch.randperm(len(tokens) - 2, generator=fixed)[: max(1, round(0.15 * len(tokens)))]
            inputs[row, : len(tokens)] = tokens
            inputs[row, masked], labels[row, masked] = self.tokenizer.mask_token_id, tokens[masked]
        return {"input_ids": inputs, "attention_mask": inputs != self.tokenizer.pad_token_id, "labels": labels}

    def train_step(self, batch: dict[str, Tensor]) -> dict[str, Any]:
        total = torch.zeros((), device=self.run.device)
        for part, share in self.run.accumulate(batch, self.params.accumulate):
            with torch.autocast(self.run.device.type, torch.bfloat16, enabled=self.params.bf16):
                loss = self.model(**part).loss * share
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()
        return {"loss": total}

    def eval_step(self, batch: dict[str, Tensor]) -> dict[str, Any]:
        logits = self.model(batch["input_ids"], batch["attention_mask"]).logits
        masked = batch["labels"] != IGNORED
        losses = torch.zeros(masked.shape, device=logits.device)
        losses[masked] = F.cross_entropy(logits[masked], batch["labels"][masked], reduction="none")
        return {"loss": (losses.sum(1), masked.sum(1))}
