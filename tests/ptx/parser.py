"""Reads PTX text into functions, with every name resolved.

An operand is a `Register`, an int (a number's bits, a variable's address or a label's place), an `Address`,
a `Function`, or a tuple of operands.
"""

import re
from collections import ChainMap
from dataclasses import dataclass, field

import numpy as np

from ptx.decoding import Meaning, decode
from ptx.faults import Unsupported


@dataclass(frozen=True, eq=False)
class Register:
    """A `.param` variable is one too, as each thread has its own."""

    name: str
    bytes: int


@dataclass(frozen=True)
class Address:
    base: Register | int
    offset: int = 0
    coordinates: tuple = ()  # in the tensor whose map is at the address


@dataclass(frozen=True)
class Instruction:
    meaning: Meaning
    operands: tuple
    guard: Register | None
    is_negated: bool
    text: str


@dataclass(eq=False)
class Function:
    parameters: list = field(default_factory=list)
    results: list = field(default_factory=list)
    code: list = field(default_factory=list)


@dataclass
class Module:
    entry: Function | None = None
    local_bytes: int = 0  # No function calls itself, so each has a fixed part of a thread's local memory.
    tables: list = field(default_factory=list)  # These keep the memory of the module's variables alive.


SINK = Register("_", 8)
SPECIAL = {
    name: Register(name, 4)
    for name in ("%laneid", *(f"%{kind}.{axis}" for kind in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"))
}
_IGNORED = re.compile(r"//.*|^\s*\.(version|target|address_size|loc|file|pragma)\b.*|\.section(?s:.*)", re.MULTILINE)
_STATEMENT = re.compile(
    r"""\s*(?: (?P<brace>[{}]) | (?P<label>[$\w]+):(?!:)
             | (?P<header>(?:\.visible\s+)?\.(?:entry|func)\b[^{;]*);? | (?P<other>[^;]+); )""",
    re.VERBOSE,
)
_HEADER = re.compile(r"\.(?P<kind>entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>[$\w]+)(?P<parameters>[^)]*)")
_VARIABLE = re.compile(
    r"(?:\.extern )?\.(global|const|local|shared) \.align \d+ \.b8\s+([$\w]+)\[(\d*)\](?: = \{(.*)\})?"
)
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,\s]+")


def _bytes(type_):
    return 1 if type_ == "pred" else int(re.search(r"\d+", type_)[0]) // 8


def _operands(text, scope):
    return tuple(_operand(item, scope) for item in _OPERAND.findall(text))


def _operand(text, scope):
    if text in scope:
        return scope[text]
    if text[0] in "{(":
        return _operands(text[1:-1], scope)
    if text[0] == "[":
        place, _, coordinates = text[1:-1].replace(" ", "").partition(",")
        base, _, offset = place.partition("+")
        return Address(_operand(base, scope), int(offset or 0), _operands(coordinates[1:-1], scope))
    if "|" in text:
        return _operands(text.replace("|", ","), scope)
    if "+" in text:
        return sum(_operand(part, scope) for part in text.split("+"))
    if re.fullmatch(r"0[fd][0-9A-F]+", text):
        return int(text[2:], 16)
    if re.fullmatch(r"-?\d+\.\d*", text):
        return int(np.float32(text).view(np.uint32))
    if re.fullmatch(r"-?(0x[0-9a-fA-F]+|\d+)U?", text):
        return int(text.removesuffix("U"), 0)
    raise Unsupported(f"the emulator does not know the operand `{text}`")


def _instruction(text, scope):
    negation, guard, opcode, operands = _INSTRUCTION.fullmatch(text).groups()
    return Instruction(decode(opcode), _operands(operands, scope), guard and scope[guard], bool(negation), text)


def _declare(text, scope, module):
    if registers := re.fullmatch(r"\.(?:reg|param)\s+\.(\w+)\s+([^\[]*)", text):
        for item in registers[2].replace(" ", "").split(","):
            stem, _, count = item.removesuffix(">").partition("<")
            names = [f"{stem}{i}" for i in range(int(count))] if count else [stem]
            scope.update({name: Register(name, _bytes(registers[1])) for name in names})
        return
    variable = _VARIABLE.fullmatch(text)
    if not variable or (variable[1] == "shared" and variable[3]):
        raise Unsupported(f"the emulator does not know the declaration `{text}`")
    space, name, size, content = variable.groups()
    if space == "shared":
        scope[name] = 0
    elif space == "local":
        scope[name] = module.local_bytes
        module.local_bytes += -(-int(size) // 16) * 16
    else:
        module.tables.append(table := np.zeros(int(size), np.uint8))
        given = [int(byte) for byte in content.split(",")] if content else []
        table[: len(given)] = given
        scope[name] = table.ctypes.data


def _parameters(text):
    return [
        Register(name, _bytes(type_)) for type_, name in re.findall(r"\.param \.(\w+)[^,]*?([$\w]+)\s*(?:,|$)", text)
    ]


def parse(text):
    module, scope, bodies = Module(), ChainMap({"_": SINK, **SPECIAL}), {}
    for statement in _STATEMENT.finditer(_IGNORED.sub("", text)):
        if statement["header"]:
            header = _HEADER.search(statement["header"])
            function = scope.setdefault(header["name"], Function())
            function.parameters, function.results = (
                _parameters(header[key] or "") for key in ("parameters", "results")
            )
            scope.update({register.name: register for register in (*function.parameters, *function.results)})
            body = bodies[function] = []
            module.entry = function if header["kind"] == "entry" else module.entry
        elif statement["brace"]:
            scope = scope.new_child() if statement["brace"] == "{" else scope.parents
        elif statement["label"]:
            scope[statement["label"]] = len(body)
        elif statement["other"].startswith("."):
            _declare(statement["other"].strip(), scope, module)
        else:
            body.append((" ".join(statement["other"].split()), scope))
    # A jump may come before its label, so names are looked up only now.
    for function, body in bodies.items():
        function.code = [_instruction(*line) for line in body]
    return module
