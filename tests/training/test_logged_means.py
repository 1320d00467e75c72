import math

import pytest
import torch

from keepbest.distributed.peers import Peers
from keepbest.training.metrics import MetricBuffer


class InTurn(Peers):
    """Workers that come one after another, so the last has what all of them gave."""

    def __init__(self):
        super().__init__()
        self.given = []

    def gather(self, value):
        self.given.append(value)
        return self.given


@pytest.mark.parametrize(
    ("logged", "mean"),
    [
        ([(1.0, 1), (4.0, 1)], 2.5),
        ([(1.0, 1.5), (5.0, 0.5)], 2.0),
        ([(math.nan, 0), (3.0, 2)], 3.0),
        ([(7.0, 0)], 7.0),
    ],
)
def test_a_logged_value_is_the_mean_of_the_workers_by_their_shares_of_the_batch(logged, mean):
    peers = InTurn()
    for value, weight in logged:
        (buffer := MetricBuffer()).add(3, {"loss": torch.tensor(value)}, weight)
        curves, _ = buffer.collect(peers)
    assert [(point.step, point.value) for point in curves["train_loss"]] == [(3, mean)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_a_tensor_is_logged_as_it_stood(dtype):
    buffer, count = MetricBuffer(), torch.zeros(1, 1, dtype=dtype)
    for step in (1, 2):
        buffer.add(step, {"count": count.add_(1)})
    curves, _ = buffer.collect(Peers())
    assert [point.value for point in curves["train_count"]] == [1, 2]
