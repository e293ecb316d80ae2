import torch

from statm_models.families.savi.sampled_loss import Sample


def test_the_mixture_loss_is_a_negative_log_likelihood():
    masks, decoded, colours = torch.rand(1, 1, 4, 1, 9).softmax(2), torch.rand(1, 1, 4, 3, 9), torch.rand(1, 1, 1, 3, 9)
    density = torch.distributions.Normal(decoded, 0.2).log_prob(colours).sum(3, keepdim=True).exp()
    expected = -((masks * density).sum(2) * (2 * torch.pi * 0.2**2) ** 1.5).log().mean()
    torch.testing.assert_close(Sample(None, masks.log(), decoded, colours).mixture_loss(0.2)[0, 0], expected)
