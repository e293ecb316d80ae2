"""The suites for the ops and layers, by name."""

from statm_kernels.diagnostics.bench.suites import (
    block,
    decoder,
    dynamics,
    mlp_decoder,
    ragged,
    slot_attention,
    time_space,
)

SUITES = {
    "time_space": time_space.SUITE,
    "block": block.SUITE,
    "slot_attention": slot_attention.SUITE,
    "ragged": ragged.SUITE,
    "dynamics": dynamics.SUITE,
    "decoder": decoder.SUITE,
    "mlp_decoder": mlp_decoder.SUITE,
}
