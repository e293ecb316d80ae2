"""How a tracker was run, as its scores state it."""

from statm_models.tracking.tracker import TrackerConfig


def model_protocol(config: TrackerConfig, slots: int, has_memory: bool) -> dict[str, object]:
    """The settings of a tracker that its scores depend on."""
    return {
        "size": config.size,
        "first_slots": config.first_slots,
        "slots": slots,
        "capacity": (config.capacity or "unlimited") if has_memory else "no memory",
        "iterations": config.iterations,
    }
