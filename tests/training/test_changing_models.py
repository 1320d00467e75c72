"""Models and optimizers that change as they train."""

import pytest
import torch

import keepbest
from keepbest.errors import InputError
from tests.support.projects import same_weights

pytestmark = pytest.mark.filterwarnings("ignore")

STEP = """
    def train_step(self, batch):
        self.change(self.run.step)
        loss = nn.functional.cross_entropy(self.logits(batch), batch["y"])
        self.optimizer.zero_grad(); loss.backward(); self.optimizer.step()
    def eval_step(self, batch):
        return {"loss": nn.functional.cross_entropy(self.logits(batch), batch["y"], reduction="none")}
    def setup_training(self, run):
        self.optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], self.params.lr)
    def logits(self, batch): return self.model(batch["x"])
    def change(self, step): pass
"""
CHANGES = {
    "a layer thawed into a new group": """
    def setup(self, run):
        self.model = run.prepare(nn.Sequential(nn.Linear(8, 6).requires_grad_(False), nn.Tanh(), nn.Linear(6, 3)))
    def change(self, step):
        if step == 4:
            first = next(iter(self.model.children()))
            first = (first[0] if isinstance(first, nn.Sequential) else first).requires_grad_()
            self.optimizer.add_param_group({"params": first.parameters(), "weight_decay": 0.05})
""",
    "a frozen backbone thawed into the same group": """
    def setup(self, run):
        self.backbone = run.prepare(nn.Linear(8, 6).requires_grad_(False))
        self.model = run.prepare(nn.Linear(6, 3))
    def logits(self, batch): return self.model(self.backbone(batch["x"]).tanh())
    def change(self, step):
        if step == 4:
            self.optimizer.param_groups[0]["params"] += self.backbone.requires_grad_().parameters()
""",
    "layers frozen and thawed in turn": """
    def setup(self, run): self.model = run.prepare(nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 3)))
    def change(self, step):
        if step in (3, 9):
            next(self.model.parameters()).requires_grad_(step == 9)
""",
    "sparse momentum": """
    def setup(self, run): self.model = run.prepare(nn.Embedding(8, 3, sparse=True))
    def setup_training(self, run): self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9)
    def logits(self, batch): return self.model(batch["x"].argmax(1))
""",
    "quantization": """
    def setup(self, run):
        from torch.ao import quantization
        net = nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 3))
        net.qconfig = quantization.get_default_qat_qconfig()
        self.model = run.prepare(quantization.prepare_qat(net))
""",
    "buffers that appear and grow": """
    class Net(nn.Linear):
        def __init__(self):
            super().__init__(8, 3)
            self.register_buffer("centre", None)
            self.register_buffer("bank", torch.zeros(2, 8))
        def forward(self, x):
            if self.training:
                self.centre = x.new_ones(8) if self.centre is None else self.centre * 0.9
                self.bank = torch.cat([self.bank, self.centre[None]])
            return super().forward(x - self.bank.mean(0))
    def setup(self, run): self.model = run.prepare(self.Net())
""",
}
NOT_DENSE = pytest.mark.host_only("The stand-in computes nothing with sparse tensors.")


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("change", [pytest.param(name, marks=[NOT_DENSE] * ("sparse" in name)) for name in CHANGES])
def test_it_resumes_exactly_and_evaluates_as_it_validated(project, said, change, workers):
    given = {"recipe": project.add(STEP + CHANGES[change]), "workers": workers, "epochs": None}
    project.train(run="unbroken", steps=12, **given)
    project.train(steps=6, **given)
    latest = project.train(steps=12, **given).latest

    for item in set(latest.item_names) - {"optimizer"}:
        assert same_weights(project.weights(item=item), project.weights("unbroken", item))
    assert project.evaluate(latest.uri, split="val", workers=workers).record.metrics == pytest.approx(
        latest.saved.metrics, rel=1e-5
    )
    assert "cannot be saved" not in said()
    if "thawed" in change and workers == 2:
        project.train(run="alone", steps=12, **given | {"workers": 1})
        torch.testing.assert_close(project.weights(), project.weights("alone"), rtol=1e-3, atol=1e-5)


def test_a_tied_weight_that_was_stored_once_loads_only_where_it_is_tied(tmp_path):
    import safetensors.torch

    from tests.support.commands import cli

    def model(*, tied):
        made = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9))
        made[1].weight = made[0].weight if tied else made[1].weight
        return made

    safetensors.torch.save_model(saved := model(tied=True), tmp_path / "model.safetensors")
    assert cli("import", tmp_path / "model.safetensors", "old/first").status == 0
    keepbest.load_checkpoint("old@latest", model=(loaded := model(tied=True)))
    assert same_weights(loaded.state_dict(), saved.state_dict())
    with pytest.raises(InputError, match=r"lacks .\.weight"):
        keepbest.load_checkpoint("old@latest", model=model(tied=False))
