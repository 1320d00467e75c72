"""torchao's tensors have no memory of their own. They are refused in plain words, before long work."""

import pytest

from keepbest.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore")

WEIGHTS = """
    def setup(self, run):
        from torchao.quantization import Int8WeightOnlyConfig, quantize_
        quantize_(base := nn.Linear(8, 8).requires_grad_(False), Int8WeightOnlyConfig())
        self.model = run.prepare(nn.Sequential(base, nn.Linear(8, 3)))
    def train_step(self, batch): raise AssertionError("a step was taken")
"""
OPTIMIZER = """
    def setup(self, run): self.model = run.prepare(nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 3)))
    def setup_training(self, run):
        from torchao.optim import AdamW8bit
        self.optimizer = AdamW8bit(self.model.parameters())
    def train_step(self, batch):
        assert self.run.step <= 3, "it was not refused within the first steps"
        self.model(batch["x"]).sum().backward()
        with torch.compiler.set_stance("force_eager"):
            self.optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "place"), [(WEIGHTS, r"model\['0.weight'\]"), (OPTIMIZER, "optimizer")], ids=["weights", "optimizer"]
)
def test_they_are_refused_with_their_place_and_a_way_out(project, source, place):
    with pytest.raises(InputError, match=f"Cannot save {place}.*no plain elements.*Train with plain tensors"):
        project.train(recipe=project.add(source))
