"""The quick ways to choose and hash examples give what the plain ways do."""

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from keepbest.data.fields import RowTypes
from keepbest.data.fingerprint import example_hash, row_hashes
from keepbest.data.sampler import shuffled
from keepbest.data.samples import Examples

VALUES = torch.rand(70, 6, generator=torch.Generator().manual_seed(0)) * 100
TYPES = (torch.bfloat16, torch.float16, torch.float64, torch.complex64, torch.bool, torch.uint8, torch.uint16)
COLUMNS = {
    "features and labels": (VALUES, VALUES[:, 0].long()),
    "no arrays": (VALUES[:, 0], VALUES[:, :1], VALUES[:, :0]),
    "views": (VALUES.view(70, 2, 3).transpose(1, 2), VALUES[:1].expand(70, 6), VALUES.clone().requires_grad_()),
    "other types": tuple(values.to(kind) for kind in TYPES for values in (VALUES, VALUES[:, 0])),
    "not numbers": (VALUES[:, 0] / 0, (VALUES - 50).log()),
    "sparse": (VALUES.to_sparse(), VALUES),
}


@pytest.mark.parametrize("length", [1, 5, 6, 100_000])
def test_the_first_of_a_shuffle_can_be_had_alone(length):
    assert np.array_equal(shuffled(length, 3, 2, count=5), shuffled(length, 3, 2)[:5])


@pytest.mark.parametrize("name", COLUMNS)
def test_tensors_are_hashed_as_their_examples_are(name):
    tensors = TensorDataset(*COLUMNS[name])
    quick, plain = Examples(tensors, "train"), Examples(Subset(tensors, range(70)), "train")
    assert quick.marks() == plain.marks()
    positions = quick.sampled()
    assert quick.hashes(positions, RowTypes(), marked=True) == [*plain.marks().values()]
    assert quick.hashes(positions, RowTypes(), marked=False) == [(example_hash(tensors[at]),) for at in positions]


def test_a_row_of_whole_numbers_is_hashed_as_their_tuple_is():
    assert row_hashes([torch.tensor([7]), torch.tensor([2**64 - 1], dtype=torch.uint64)]) == [
        example_hash((7, 2**64 - 1))
    ]
