"""A GAN for handwritten digits: two networks and two optimizers in one checkpoint, chosen by sample quality."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from torchmetrics import Metric

import keepbest

NOISE = 32
SPLITS = {"train": slice(0, 1150), "val": slice(1150, 1438), "test": slice(1438, None)}


class FrechetDistance(Metric):
    """Between Gaussians fitted to real and to generated pixels. FID is the same on a network's features."""

    moments: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("moments", torch.zeros(2, 65, 65, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, real: Tensor, generated: Tensor) -> None:
        both = F.pad(torch.stack([real, generated]).double(), (0, 1), value=1)  # The ones give sums and the count.
        self.moments += both.mT @ both

    def compute(self) -> Tensor:
        moments = self.moments / self.moments[0, -1, -1]
        means = moments[:, :-1, -1]
        a, b = moments[:, :-1, :-1] - means[:, :, None] * means[:, None, :]
        overlap: Tensor = torch.linalg.eigvals(a @ b).real.clamp(min=0).sqrt().sum()
        distance: Tensor = (means[0] - means[1]).square().sum()
        return distance + torch.trace(a) + torch.trace(b) - 2 * overlap


def network(inputs: int, outputs: int, norm: type[nn.Module]) -> nn.Sequential:
    hidden = [nn.Sequential(nn.Linear(width, 128), norm(128), nn.LeakyReLU(0.2)) for width in (inputs, 128)]
    return nn.Sequential(*hidden, nn.Linear(128, outputs))


class DigitsGAN(keepbest.Recipe):
    class Params(keepbest.Params):
        lr: float = 1e-3

    def setup(self, run: keepbest.Run) -> None:
        self.generator = run.prepare(network(NOISE, 64, nn.BatchNorm1d).append(nn.Sigmoid()))
        self.quality = FrechetDistance()

    def setup_training(self, run: keepbest.Run) -> None:
        self.critic = run.prepare(network(64, 1, nn.Identity))
        self.generator_optimizer = torch.optim.Adam(self.generator.parameters(), self.params.lr, (0.5, 0.99))
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), self.params.lr, (0.5, 0.99))

    def dataset(self, split: str) -> TensorDataset:
        """Each image comes with fixed noise, so that a score does not depend on how the split is batched."""
        pixels = torch.tensor(np.random.RandomState(0).permutation(load_digits().data) / 16, dtype=torch.float32)
        return TensorDataset(pixels[SPLITS[split]], torch.randn(len(pixels), NOISE)[SPLITS[split]])

    def train_step(self, batch: tuple[Tensor, Tensor]) -> dict[str, Any]:
        real, noise = batch
        generated = self.generator(torch.randn_like(noise))
        on_real, on_generated = self.critic(torch.cat([real, generated.detach()])).chunk(2)
        critic_loss = F.softplus(-on_real).mean() + F.softplus(on_generated).mean()
        self.descend(self.critic_optimizer, critic_loss)
        generator_loss = F.softplus(-self.critic(generated)).mean()
        self.descend(self.generator_optimizer, generator_loss)
        return {"critic_loss": critic_loss, "generator_loss": generator_loss}

    def descend(self, optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def metrics(self, split: str) -> dict[str, Metric]:
        return {"frechet": self.quality}

    def eval_step(self, batch: tuple[Tensor, Tensor]) -> dict[str, Any]:
        real, noise = batch
        self.quality.update(real, self.generator(noise))
        return {}

    @torch.no_grad()
    def after_validation(self, metrics: Mapping[str, float]) -> None:
        """The same noise each time, from a generator of its own, and no change to the BatchNorm statistics."""
        noise = torch.randn(64, NOISE, generator=torch.Generator().manual_seed(0)).to(self.run.device)
        samples = self.generator.eval()(noise)
        self.generator.train()
        self.run.log({"samples": keepbest.Image(samples.view(-1, 1, 8, 8)), "pixels": keepbest.Histogram(samples)})
