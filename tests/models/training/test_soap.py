import torch

from statm_models.training.soap import Soap


def test_soap_beats_adam_on_correlated_inputs():
    inputs = torch.randn(256, 12) * torch.logspace(0, -2, 12) @ torch.linalg.qr(torch.randn(12, 12)).Q
    truth = torch.randn(12, 5)

    def error(optimizer_class):
        weight = torch.zeros(12, 5, requires_grad=True)
        optimizer = optimizer_class([weight], lr=0.05)
        for _ in range(150):
            optimizer.zero_grad()
            (inputs @ (weight - truth)).square().mean().backward()
            optimizer.step()
        return (weight - truth).norm()

    assert error(Soap) < error(torch.optim.Adam) / 10
