"""The CPU time that a training batch takes to fetch, beside a plain DataLoader on the same data set."""

import random
import time
from collections.abc import Callable, Iterable
from typing import Any

import datasets
import numpy as np
import torch
from torch.utils.data import DataLoader

import keepbest
from benchmarks.measuring import Rounds, take_turns
from keepbest.data.fetching import BatchRequest, Fetcher
from keepbest.data.map_style import quickest_ways
from keepbest.state.rng import OwnGenerators

EXAMPLES, BATCH = 6400, 64
COINS: dict[str, Callable[[], Any]] = {
    "torch": lambda: torch.rand(1),
    "Python": lambda: random.random(),
    "NumPy": lambda: np.random.rand(),
}


class Images(torch.utils.data.Dataset[Any]):
    def __init__(self, coin: Callable[[], Any] | None = None) -> None:
        self.x, self.y, self.coin = torch.rand(EXAMPLES, 1, 28, 28), torch.randint(10, (EXAMPLES,)), coin

    def __len__(self) -> int:
        return EXAMPLES

    def __getitem__(self, index: int) -> Any:
        image = self.x[index]
        return image.flip(-1) if self.coin and self.coin() < 0.5 else image, self.y[index]


def fetch() -> None:
    torch.set_num_threads(1)
    table = datasets.Dataset.from_dict({"x": np.random.rand(EXAMPLES, 32), "y": np.random.randint(10, size=EXAMPLES)})

    def flipped(rows: Any) -> Any:
        return {"x": [torch.tensor(x[::-1] if torch.rand(1) < 0.5 else x) for x in rows["x"]], "y": rows["y"]}

    kinds: dict[str, tuple[Any, float | None]] = {
        "a Hugging Face data set": (table.with_format("torch"), 1.2),
        "the same, as lists": (table, 1.2),
        "the same, with a random flip in its transform": (table.with_transform(flipped), 1.6),
        "a class of one's own": (Images(), None),
    } | {f"the same, with a random flip by {name}": (Images(coin), 1.6) for name, coin in COINS.items()}
    for name, (dataset, target) in kinds.items():
        _beside_a_loader(dataset).report(name, "keepbest", "DataLoader", target)


def _beside_a_loader(dataset: Any) -> Rounds:
    batches = np.random.permutation(EXAMPLES).reshape(-1, BATCH).tolist()
    collate = keepbest.Recipe().collate
    fetcher = Fetcher(dataset, collate, ways=quickest_ways(dataset, collate, OwnGenerators()))

    def cpu(fetched: Iterable[Any]) -> float:
        began = time.process_time()
        assert sum(1 for _ in fetched) == len(batches)
        return time.process_time() - began

    return take_turns(
        {
            "keepbest": lambda: cpu(fetcher[BatchRequest(indices, "0/1")] for indices in batches),
            "DataLoader": lambda: cpu(DataLoader(dataset, batch_sampler=batches)),
        },
        9,
    )
