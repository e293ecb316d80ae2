"""Fused attention for object-centric video: ops, and the layers built on them.

Shapes: B batch, T frames, L memory entries, N slots, D slot size, H heads, E head_dim.
"""

from statm_kernels.adapt.accelerate import accelerate
from statm_kernels.adapt.add_memory import add_memory
from statm_kernels.adapt.explain import explain
from statm_kernels.layers.broadcast_decoder import BroadcastDecoder
from statm_kernels.layers.clip_state import stream
from statm_kernels.layers.mlp_decoder import MLPDecoder
from statm_kernels.layers.slot_attention import SlotAttention
from statm_kernels.layers.stateful_predictor import StatefulPredictor
from statm_kernels.layers.statm import STATM
from statm_kernels.layers.statm_dynamics import STATMDynamics
from statm_kernels.layers.time_space_attention import TimeSpaceAttention
from statm_kernels.memory import RingMemory
from statm_kernels.ops.ragged import ragged_attention
from statm_kernels.ops.slot import slot_attention
from statm_kernels.ops.time_space import time_space_attention
from statm_kernels.runtime.backend import FallbackWarning, use_backend

__all__ = [
    "STATM",
    "BroadcastDecoder",
    "FallbackWarning",
    "MLPDecoder",
    "RingMemory",
    "STATMDynamics",
    "SlotAttention",
    "StatefulPredictor",
    "TimeSpaceAttention",
    "accelerate",
    "add_memory",
    "explain",
    "ragged_attention",
    "slot_attention",
    "stream",
    "time_space_attention",
    "use_backend",
]
