"""Where the weights of a published `nn.GRUCell` live in our slot attention."""

from statm_kernels import SlotAttention
from statm_models.storage.place import Place, Places


def gru_places(prefix: str, corrector: SlotAttention) -> Places:
    """For the published slot attention whose names start with `prefix`."""
    gru = corrector.gru
    yield f"{prefix}gru.weight_ih", Place(gru.from_input.weight)
    yield f"{prefix}gru.weight_hh", Place(gru.from_state.weight)
    yield f"{prefix}gru.bias_ih", Place(gru.from_input.bias)
    yield f"{prefix}gru.bias_hh", Place(gru.get_parameter("state_bias"))
