"""A user's own Dataset, model, Task and callback: fitting a line."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import statm_models

lightning = pytest.importorskip("lightning.pytorch")


class Points(torch.utils.data.Dataset):
    """Noisy points on a line, with noise from each global stream."""

    def __init__(self, slope=2.0):
        self.slope = slope

    def __len__(self):
        return 16

    def __getitem__(self, index):
        x = torch.tensor([index / 8 - 1])
        noise = random.random() + np.random.rand() + torch.rand(1) - 1.5
        return x, self.slope * x + 0.01 * noise


class Fit(statm_models.Task):
    default_settings = statm_models.Settings(steps=20, batch_size=4, learning_rate=0.1, max_grad_norm=None)

    def loss(self, batch, step):
        x, y = batch
        return (self.model(x) - y).square().mean(), {}


class StopAt(lightning.Callback):
    def __init__(self, step):
        self.step = step
        self.seen = []

    def on_train_batch_end(self, trainer, *_):
        self.seen.append((trainer.global_step, trainer.callback_metrics["loss/total"].item()))
        trainer.should_stop = trainer.global_step == self.step


def line():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


def fit(out, model=None, data=None, task=Fit, **options):
    model = model or line()
    options = {"device": "cpu", "workers": 0} | options
    return model, statm_models.train(data=data or Points(), out=out, model=model, task=task, **options)
