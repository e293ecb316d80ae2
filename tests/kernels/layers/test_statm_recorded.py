import pytest
import torch

from statm_kernels import STATM
from statm_models import load_weights
from tests.support.recorded import case_names, load_case


@pytest.mark.parametrize("name", case_names("statm_block"))
def test_recorded_case(name, backend, device):
    case = load_case("statm_block", name)
    block = STATM(**case.config).to(device)
    load_weights(block, case.weights)
    clip = case.tensor("slots", device).requires_grad_()
    memory, steps = None, []
    for slots in clip.unbind(1):
        predicted, memory = block(slots, memory)
        steps.append(predicted)
    predicted = torch.stack(steps, dim=1)
    predicted.backward(case.tensor("cotangent", device))
    case.assert_matches("predicted", predicted, 2e-5)
    case.assert_matches("grad/slots", clip.grad, 5e-5)
    case.assert_weight_gradients_match(block, 5e-5)
