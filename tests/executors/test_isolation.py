"""Settings that a job changes are put back for its caller."""

import pytest
import torch

from keepbest.executors.isolation import left_as_it_was

READINGS = [
    "get_float32_matmul_precision()",
    "backends.cuda.matmul.allow_tf32",
    "backends.cudnn.allow_tf32",
    "backends.fp32_precision",
    *(f"backends.{name}.fp32_precision" for name in ("cuda.matmul", "cudnn", "cudnn.conv", "cudnn.rnn")),
    *(f"backends.mkldnn.{name}.fp32_precision" for name in ("matmul", "conv", "rnn")),
]
CHANGES = [
    "set_float32_matmul_precision('high')",
    "set_float32_matmul_precision('medium')",
    "backends.cuda.matmul.allow_tf32 = True",
    "backends.cudnn.allow_tf32 = False",
    "backends.fp32_precision = 'tf32'",
    "backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.cudnn.conv.fp32_precision = 'ieee'",
    "backends.mkldnn.conv.fp32_precision = 'bf16'",
]


def precisions():
    def read(name):
        try:
            return eval(f"torch.{name}")
        except RuntimeError:
            return "refused"

    return {name: read(name) for name in READINGS}


@pytest.mark.parametrize("callers", ["get_num_threads()", *CHANGES])
def test_older_and_newer_precision_settings_come_back(callers):
    at_first = precisions()
    with left_as_it_was():
        exec(f"torch.{callers}", {"torch": torch})
        before = precisions()
        for jobs in CHANGES:
            with left_as_it_was():
                exec(f"torch.{jobs}", {"torch": torch})
            assert precisions() == before, jobs
    assert precisions() == at_first and "refused" not in at_first.values()
