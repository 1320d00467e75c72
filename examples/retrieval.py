"""Search by example: given a handwritten digit, rank twenty others so that those of the same digit come first."""

from typing import Any

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torchmetrics.retrieval import RetrievalMRR, RetrievalNormalizedDCG

import keepbest

CANDIDATES = 20


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32))

    def forward(self, query: Tensor, candidate: Tensor) -> Tensor:
        return 10 * F.cosine_similarity(self.layers(query), self.layers(candidate)) - 5


class Ranker(keepbest.Recipe):
    class Params(keepbest.Params):
        lr: float = 3e-3

    def setup(self, run: keepbest.Run) -> None:
        self.model = run.prepare(Encoder())

    def setup_training(self, run: keepbest.Run) -> None:
        self.optimizer = torch.optim.AdamW(self.model.parameters(), self.params.lr)

    def dataset(self, split: str) -> list[dict[str, Any]]:
        """A row for each query and candidate. The splits share no image."""
        pixels, digits = load_digits(return_X_y=True)
        images = torch.tensor(pixels / 16, dtype=torch.float32)
        chosen = torch.randperm(len(images)).split([1097, 350, 350])[["train", "val", "test"].index(split)].tolist()
        rows = []
        for query in chosen:
            others = [chosen[at] for at in torch.randperm(len(chosen)).tolist() if chosen[at] != query]
            match = next(other for other in others if digits[other] == digits[query])
            for other in [match, *[other for other in others if other != match][-(CANDIDATES - 1) :]]:
                pair = {"query": images[query], "candidate": images[other]}
                rows.append(pair | {"number": query, "relevant": bool(digits[other] == digits[query])})
        return rows

    def train_step(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        scores = self.model(batch["query"], batch["candidate"])
        loss = F.binary_cross_entropy_with_logits(scores, batch["relevant"].float())
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss}

    def metrics(self, split: str) -> dict[str, Any]:
        return {"ndcg": RetrievalNormalizedDCG(top_k=10), "mrr": RetrievalMRR()}

    def eval_step(self, batch: dict[str, Tensor]) -> dict[str, Any]:
        scores = self.model(batch["query"], batch["candidate"])
        ranking = scores.sigmoid(), batch["relevant"], batch["number"]  # The last makes each query one group.
        loss = F.binary_cross_entropy_with_logits(scores, batch["relevant"].float(), reduction="none")
        return {"loss": loss, "ndcg": ranking, "mrr": ranking}

    def predict_step(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"score": self.model(batch["query"], batch["candidate"])}
