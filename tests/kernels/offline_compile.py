"""Compiles the Triton kernels for real cards, with none present, and prints what each binary needs as JSON.

It runs as a script because the other tests switch Triton to its interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from statm_kernels.ops.time_space.arguments import Inputs, Options
from statm_kernels.ops.time_space.triton_backend import Kernels
from tests.kernels.cases import Case


def launches(case):
    arguments = case.arguments("cpu")
    arguments["counts"] = arguments.get("count")
    arguments["seed"] = torch.zeros(2, dtype=torch.int64) if case.dropout_p else None
    inputs = Inputs(*map(arguments.get, Inputs._fields))
    kernels = Kernels(inputs, Options(*map(arguments.get, Options._fields)), training=True)
    return [launch for launch in (kernels.forward_launch, kernels.backward_launch, kernels.age_launch) if launch]


def resources(variant, capability):
    binary = variant.compile(GPUTarget("cuda", capability, 32))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {"kernel": binary.name, "shared": binary.metadata.shared, "registers": registers, "spilled": stack // 4}
