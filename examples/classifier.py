"""Trains a classifier, then distils it into one a fraction of its size. It takes seconds on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from gkd_plus import AdaptorConfig, AdaptorTrainer


class Classifier(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(2, width), nn.GELU()), nn.Linear(width, 2)

    def forward(self, points: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.body(points)
        return self.head(hidden), hidden


def adaptor(batch: list[Tensor], outputs: tuple[Tensor, Tensor]) -> dict[str, Any]:
    logits, hidden = outputs
    loss = nn.functional.cross_entropy(logits, batch[1])
    return {"losses": [loss], "logits": logits, "hidden": [hidden], "labels": batch[1]}


def accuracy(found: Any) -> dict[str, float]:
    return {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()}


def main(folder: str = "runs/classifier") -> dict[str, float]:
    torch.manual_seed(0)
    train, test = (TensorDataset(x, (x[:, 0] * x[:, 1] > 0).long()) for x in torch.randn(2, 512, 2))
    shared = {"train_dataset": train, "eval_dataset": test, "adaptor": adaptor, "compute_metrics": accuracy}
    options = {"learning_rate": 0.03, "per_device_train_batch_size": 64, "num_train_epochs": 15, "save_strategy": "no"}

    teacher = AdaptorTrainer(Classifier(128), AdaptorConfig(f"{folder}/teacher", **options), **shared)
    teacher.train()

    # With `task_weight=0` the student learns from the teacher alone.
    args = AdaptorConfig(f"{folder}/student", task_weight=0, distill_temperature=2, hidden_weight=0.1, **options)
    student = AdaptorTrainer(Classifier(8), args, teacher_model=teacher.model, **shared)
    before = student.evaluate()
    student.train()
    student.save_model()
    results = {"teacher": teacher.evaluate(), "untrained student": before, "student": student.evaluate()}
    return {name: metrics["eval_accuracy"] for name, metrics in results.items()}


if __name__ == "__main__":
    print(main())
