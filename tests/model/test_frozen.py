import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from nanogpt.model.frozen import CAN_PACK, Frozen


@pytest.mark.skipif(not CAN_PACK, reason="torch was built without MKL")
@given(tokens=st.integers(1, 1200), inputs=st.integers(1, 700), outputs=st.integers(1, 700))
def test_what_was_packed_once_serves_any_number_of_tokens(tokens, inputs, outputs):
    """Torch itself uses packed weights only for the number that they were packed for."""
    torch.manual_seed(0)
    weight, x = torch.randn(outputs, inputs), torch.randn(1, tokens, inputs, requires_grad=True)
    d_y, packed = torch.randn(1, tokens, outputs), Frozen(weight.clone(), packs=True)
    packed.weight.zero_()  # so that only the packed copies can give the answer
    found = [(y, *torch.autograd.grad(y, x, d_y)) for y in (packed(x), F.linear(x, weight))]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)
