"""Compiles the Triton kernels for a real card, with none present, and prints what each binary needs as JSON lines.

It is a script, `python -m tests.kernels.offline_compile CAPABILITY GROUP`, because the other tests switch Triton to
its interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget

from statm_kernels.ops.time_space.arguments import Inputs, Options
from statm_kernels.ops.time_space.op import MAX_SLOTS, MAX_WIDTH
from statm_kernels.ops.time_space.triton_backend import Kernels
from statm_kernels.ops.time_space.triton_settings import choose_tiling
from tests.kernels.cases import SPACE, TIME, Case

EVERY_KEYWORD = Case(counts=(1, 1), heads=4, ages=("age_keys", "age_values"), masked=True, dropout_p=0.1)


def launches(case):
    arguments = case.arguments("cpu")
    arguments["counts"] = arguments.get("count")
    arguments["seed"] = torch.zeros(2, dtype=torch.int64) if case.dropout_p else None
    inputs = Inputs(*map(arguments.get, Inputs._fields))
    kernels = Kernels(inputs, Options(*map(arguments.get, Options._fields)), training=True)
    return [launch for launch in (kernels.forward_launch, kernels.backward_launch, kernels.age_launch) if launch]


def time_space_choices(temporal):
    """Each distinct choice of tiles, at the largest sizes that get it and with every keyword on."""
    largest = {}
    for dtype, slots, width in product(
        (torch.float32, torch.bfloat16), range(1, MAX_SLOTS + 1), range(1, MAX_WIDTH + 1)
    ):
        padded = [max(16, triton.next_power_of_2(size)) for size in (slots, width)]
        for backward in (False, True):
            tiling = choose_tiling(slots, width, dtype, temporal == "cs", backward)
            largest[backward, dtype, tiling, *padded] = (slots, width)
    for (backward, dtype, *_), (slots, width) in largest.items():
        case = replace(EVERY_KEYWORD, slots=slots, width=width, dtype=dtype, temporal=temporal)
        yield case, launches(case)[backward].variant()


def time_space_forms():
    """What the tiles do not show: the other dtype, branches, keywords, precision and alignments."""
    paper = Case(counts=(1, 1), heads=4, slots=11)
    for case in (
        paper,
        replace(paper, branches=TIME),
        replace(paper, branches=SPACE),
        replace(paper, slots=24, width=48, dtype=torch.float16, separate=True),
        replace(EVERY_KEYWORD, width=18, dtype=torch.float16),
        replace(EVERY_KEYWORD, width=242, slots=15),
        replace(EVERY_KEYWORD, width=1, slots=1, heads=1),
    ):
        yield from ((case, launch.variant()) for launch in launches(case))
    for launch in launches(replace(paper, slots=40)):
        yield "tf32", launch.variant(tf32=True)
    for launch in launches(paper):
        yield "odd offset", launch.variant(alignment=1)


GROUPS = {
    "corresponding slots": lambda: time_space_choices("cs"),
    "all slots": lambda: time_space_choices("as"),
    "forms": time_space_forms,
}


def resources(variant, capability):
    binary = variant.compile(GPUTarget("cuda", capability, 32))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {"kernel": binary.name, "shared": binary.metadata.shared, "registers": registers, "spilled": stack // 4}


if __name__ == "__main__":
    for label, variant in GROUPS[sys.argv[2]]():
        print(json.dumps(resources(variant, int(sys.argv[1])) | {"case": str(label)}), flush=True)
