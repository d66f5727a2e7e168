"""Training a learned map's networks with Lightning, in the middle of a job's rounds."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor, nn

from torchbandits.harness.jobs.trainer import plain_trainer, quiet_lightning
from torchbandits.policies.training import optimiser_for


class Refresh(LightningModule):
    def __init__(self, loss: nn.Module, steps: int, learning_rate: float) -> None:
        super().__init__()
        self.loss, self.steps, self.learning_rate = loss, steps, learning_rate

    def training_step(self, batch: tuple[Tensor, ...], _index: int) -> Tensor:
        return self.loss(*batch)

    def configure_optimizers(self) -> Any:
        optimizer, schedule = optimiser_for(self.loss, self.steps, self.learning_rate)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def train(
    loss: nn.Module, batches: Iterable[tuple[Tensor, ...]], steps: int, learning_rate: float
) -> None:
    """Minimise `loss(*batch)` over the `steps` batches."""
    device = next(loss.parameters()).device
    refresh = Refresh(loss, steps, learning_rate)
    # Off the main thread, gradients are on, and Lightning leaves the job's signal handlers alone.
    with quiet_lightning(), ThreadPoolExecutor(1) as thread:
        thread.submit(plain_trainer(device, []).fit, refresh, batches).result()
    loss.zero_grad()
    loss.to(device)  # Lightning leaves its module on the CPU
