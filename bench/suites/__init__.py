"""The suites, by name."""

from bench.suites import block, dynamics, families, model, ragged, slot_attention, time_space, wide

SUITES = {
    "time_space": time_space.SUITE,
    "block": block.SUITE,
    "slot_attention": slot_attention.SUITE,
    "ragged": ragged.SUITE,
    "model": model.SUITE,
    "families": families.SUITE,
    "dynamics": dynamics.SUITE,
    "wide": wide.SUITE,
}
