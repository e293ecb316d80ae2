"""Fused attention for object-centric video: ops, and the layers built on them.

Shapes: B batch, T frames, L memory entries, N slots, D slot width, H heads, E head width.
"""

from statm_kernels.attention import TimeSpaceAttention
from statm_kernels.backend import FallbackWarning, use_backend
from statm_kernels.block import STATM
from statm_kernels.corrector import SlotAttention
from statm_kernels.decoder import BroadcastDecoder
from statm_kernels.dynamics import STATMDynamics
from statm_kernels.memory import RingMemory
from statm_kernels.ops.ragged import ragged_attention
from statm_kernels.ops.slot import slot_attention
from statm_kernels.ops.time_space import time_space_attention
from statm_kernels.predictor import StatefulPredictor

__all__ = [
    "STATM",
    "BroadcastDecoder",
    "FallbackWarning",
    "RingMemory",
    "STATMDynamics",
    "SlotAttention",
    "StatefulPredictor",
    "TimeSpaceAttention",
    "ragged_attention",
    "slot_attention",
    "time_space_attention",
    "use_backend",
]
