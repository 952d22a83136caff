"""Each pass of the lowering, alone: it is given parsed text, and must make the listed ops appear and disappear."""

import re

import pytest
from torch_mlir import ir

from shapescript.dialect.context import session
from shapescript.dialect.text.parser import parse_module
from shapescript.lowering import pipeline

CENTRE = """
    %1 = ss.reduce max %0 {axes = [1]} : f32[n 1]
    %2 = ss.map sub %0, %1 : f32[n 8]
    return %2"""
CHAIN = """
    %1 = ss.map exp %0 : f32[n 8]
    %2 = ss.map neg %1 : f32[n 8]
    return %2"""
WINDOW = """
    %1 = ss.window %0 {map = (d0, d1, d2) -> (d0, d1 + d2), padded = 0} : f32[n 6 3]
    %2 = ss.reduce max %1 {axes = [2]} : f32[n 6 1]
    return %2"""
TOTAL = """
    %1 = ss.reduce add %0 {axes = [0, 1]} : f32[1 1]
    return %1"""
ROWS_AND_TOTAL = """
    %1 = ss.map tanh %0 : f32[n 8]
    %2 = ss.reduce add %1 {axes = [0]} : f32[1 8]
    return %1, %2"""
UPDATE = """
    %1 = ss.argument <1> : f32[2*n 8]
    %2 = ss.map exp %0 : f32[n 8]
    %3 = ss.update %1, %2, <n>, <0> {steps = [1, 1]} : f32[2*n 8]
    return %3"""
KERNEL, GENERIC = '"kernel.fused"', "linalg.generic"
# A pass, its target, a body, and for some patterns how often each is in the text before and after the pass.
CASES = [
    ("lower_to_linalg", "cpu", CENTRE, {GENERIC: (0, 2), "ss.map": (1, 0), "reduction": (0, 1)}),
    ("fuse_elementwise", "cpu", CHAIN, {GENERIC: (2, 1), "math.exp": (1, 1)}),
    ("fuse_elementwise", "cpu", WINDOW, {GENERIC: (2, 1), "tensor.extract ": (1, 1)}),
    ("fuse", "cpu", CHAIN, {KERNEL: (0, 1), r"kernel.loops = array<i64: 0, 1>": (0, 1)}),
    ("fuse", "cuda", CENTRE, {KERNEL: (0, 1), r"kernel.loops = array<i64: 0>": (0, 2), "schedule": (0, 0)}),
    ("split_reductions", "cpu", TOTAL, {GENERIC: (1, 2), "kernel.partials": (0, 1), 'rule = "split"': (0, 1)}),
    ("fuse_sums", "cpu", ROWS_AND_TOTAL, {KERNEL: (0, 1), "kernel.loops": (0, 2), "kernel.partials": (0, 1)}),
    ("expose_copies", "cuda", UPDATE, {GENERIC: (1, 2)}),
    ("fuse_updates", "cuda", UPDATE, {r'insert_slice.*\n *"kernel.yield"': (0, 1), "insert_slice": (1, 1)}),
    ("plan_buffers", "cpu", UPDATE, {"it copies": (0, 1), 'intrinsic = "release"': (0, 1), "ss.result0": (0, 1)}),
    ("schedule_for_cpu", "cpu", CENTRE, {r'rows = \[0\], rows_for_weights = 264 : i64, rule = "balanced"': (0, 1)}),
    ("schedule_for_cuda", "cuda", CENTRE, {r"grid = \[\[0\]\], plans = ": (0, 1)}),
    ("size_tiles", "cpu", CENTRE, {r'fused"\(%\w+\)': (1, 0), r'fused"\(%\w+, %\w+, %\w+\)': (0, 1)}),
]


@pytest.mark.parametrize(("name", "device", "body", "counts"), CASES, ids=[case[0] for case in CASES])
def test_a_pass(name, device, body, counts):
    steps = [step for stage in pipeline.passes(device).values() for step in stage]
    at = list(map(pipeline.pass_name, steps)).index(name)
    with session():
        module = parse_module(f"func @f(%checks, n) {{\n%0 = ss.argument <0> : f32[n 8]{body}\n}}")
        for step in steps[:at]:
            module = step(module) or module
        module = ir.Module.parse(before := str(module))
        module = steps[at](module) or module
        module.operation.verify()
        after = str(module)
    print(after)
    assert {x: (len(re.findall(x, before)), len(re.findall(x, after))) for x in counts} == counts
