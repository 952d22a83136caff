"""Makes object code for another architecture than this machine's.

The LLVM in the MLIR wheel has only the back end for the machine that it runs on. So the module is translated to LLVM
IR, and llvmlite, whose LLVM has every back end, optimises and compiles that.
"""

from __future__ import annotations

import struct

from torch_mlir import ir
from torch_mlir.dialects import llvm

from shapescript.dialect import mlir
from shapescript.dialect.scalars import op
from shapescript.lowering.errors import ToolError
from shapescript.lowering.native import code
from shapescript.lowering.native.target import Cpu

_OLDEST_LLVM = 22  # Before it, masked loads and stores were spelt otherwise.


def _as_integers(value: ir.Attribute, type_: ir.Type) -> ir.Attribute:
    """The bits of a constant that is one f32 or f64, or a vector of them. `type_` is the type of those bits."""
    element = type_.element_type if isinstance(type_, ir.VectorType) else type_
    as_float, as_integer = "fi" if mlir.width(element) == 32 else "dq"

    def bits(number: float) -> ir.Attribute:
        return ir.IntegerAttr.get(element, struct.unpack(as_integer, struct.pack(as_float, number))[0])

    if isinstance(value, ir.FloatAttr):
        return bits(value.value)
    numbers = ir.DenseFPElementsAttr(value)
    return ir.DenseElementsAttr.get([bits(numbers[i]) for i in range(len(numbers))], type_)


def _hide_floats(module: ir.Module) -> None:
    """Rewrites each float constant as a cast of its bits, because the wheel's LLVM prints floats in a newer syntax.

    A `freeze` keeps the translation from folding the cast. The optimiser then removes both.
    """
    for old in [each for each in mlir.walk(module.operation) if each.name == "llvm.mlir.constant"]:
        if isinstance(element := code.element_of(old.result), ir.FloatType):
            type_ = code.vector_of(code.integer(mlir.width(element)), code.lanes_of(old.result))
            with ir.InsertionPoint(old), old.location:
                bits = mlir.create("llvm.mlir.constant", [type_], value=_as_integers(old.attributes["value"], type_))
                old.result.replace_all_uses_with(op("llvm.bitcast", op("llvm.freeze", bits.result), to=old.result.type))
            old.erase()


def object_code(module: ir.Module, cpu: Cpu) -> bytes:
    """`module` is in the LLVM dialect."""
    needs = f"making code for {cpu.architecture} on this machine needs llvmlite 0.50 or later"
    try:
        from llvmlite import binding
    except ModuleNotFoundError:
        raise ToolError(f"{needs}; run `pip install llvmlite`") from None
    if binding.llvm_version_info[0] < _OLDEST_LLVM:
        raise ToolError(f"{needs}; run `pip install --upgrade llvmlite`")
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(f"{cpu.architecture}-unknown-linux-gnu")
    machine = target.create_target_machine(cpu.llvm_cpu, opt=2, reloc="pic", codemodel="small")
    _hide_floats(module)
    text = llvm.translate_module_to_llvmir(module.operation)  # type: ignore[attr-defined]  # It has no stub.
    parsed = binding.parse_assembly(text)
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(parsed, passes)
    return bytes(machine.emit_object(parsed))
