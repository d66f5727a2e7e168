"""Train a network with Lightning, and let its hidden layer compete as a feature map.

The network learns from the first 600 digits. The bandit then meets the others.
"""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from torchbandits import Bandit
from torchbandits.features import Layer, load_weights

TRAINING_ROWS, BANDIT_ROWS = 600, 400


def backbone() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 16), nn.Tanh())


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.backbone, self.head = backbone(), nn.Linear(16, 10)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        pixels, labels = batch
        return nn.functional.cross_entropy(self.head(self.backbone(pixels)), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main() -> None:
    torch.manual_seed(0)
    pixels, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    pixels = pixels.float() / 16

    trainer = lightning.Trainer(
        max_epochs=20, accelerator="cpu", logger=False, enable_progress_bar=False
    )
    rows = TensorDataset(pixels[:TRAINING_ROWS], labels[:TRAINING_ROWS])
    trainer.fit(Classifier(), DataLoader(rows, batch_size=100, shuffle=True))
    trainer.save_checkpoint("classifier.ckpt")

    trained = load_weights(backbone(), "classifier.ckpt")
    features = {"trained": Layer(trained, "3"), "untrained": backbone(), "pixels": nn.Identity()}
    bandit = Bandit(range(10), features)
    for row in range(TRAINING_ROWS, TRAINING_ROWS + BANDIT_ROWS):
        decision = bandit.choose(pixels[row])
        bandit.learn(decision.id, decision.arm == int(labels[row]))
    for name, weight in bandit.weights().items():
        print(f"{name}: {weight:.2f}")


if __name__ == "__main__":
    main()
