"""Products of narrow operands, on each CPU variant and on a scalar model of AMX. Their sums are exact in any order."""

import re
from dataclasses import replace

import pytest
import torch
from guarded import guarded
from torch_mlir import ir

import shapescript
from shapescript import modules
from shapescript.commands import ssc
from shapescript.dialect import mlir
from shapescript.dialect.scalars import op
from shapescript.lowering.cpu import tile_panels
from shapescript.lowering.native import code, features, target
from shapescript.lowering.native.code import Int
from shapescript.runtime.call.entries import supported_cpus

SIZES = ((1, 1, 1), (7, 0, 3), (7, 33, 19), (3, 600, 259), (70, 1088, 150), (48, 64, 96))
DTYPES = {"i8": torch.int8, "u8": torch.uint8, "i16": torch.int16}


def shape(axes, numbers):
    return [numbers["mkn".index(axis)] for axis in axes.split()]


@pytest.mark.parametrize(
    ("cpu", "a", "left", "b", "right"),
    [(cpu, "u8", "m k", "i8", "n k") for cpu in supported_cpus()]
    + [(supported_cpus()[0], "i8", "m k", "u8", "k n"), (supported_cpus()[0], "i16", "k m", "i16", "k n")],
)
def test_narrow_integers_are_summed_in_i32(cpu, a, left, b, right, monkeypatch):
    monkeypatch.setattr(modules, "supported_cpus", lambda: [cpu])
    check_integers(a, left, b, right)


def check_integers(a, left, b, right, name="model"):
    text = f"fn f(x: {a}[{left}], w: {b}[{right}]) -> i32[m n] = einsum(x to i32, w to i32: {left}, {right} -> m n)"
    product = shapescript.compile(text, name).f
    torch.manual_seed(0)
    for numbers in SIZES:
        x, w = (torch.randint(1 << 16, shape(axes, numbers)).to(DTYPES[t]) for t, axes in ((a, left), (b, right)))
        want = torch.einsum(f"{left},{right}->mn", x.long(), w.long()).int()
        assert torch.equal(product(guarded(x), guarded(w)), want), numbers


def test_a_product_of_i8_still_wraps():
    x = torch.full((9, 9), 100, dtype=torch.int8)
    assert torch.equal(shapescript.compile("fn f(x: i8[n n]) -> i8[n n] = x @ x").f(x), x @ x)


def test_the_extensions_are_in_the_machine_code(tmp_path, capsys):
    (path := tmp_path / "a.ss").write_text(
        "fn f(x: i8[48 64], w: i8[64 64]) -> i32[48 64] = (x to i32) @ (w to i32)\n"
        "fn g(x: bf16[48 64], w: bf16[64 64]) -> bf16[48 64] = x @ w"
    )
    assert ssc([str(path), "--target", "cpu", "--arch", "x86-64-v4", "--emit", "asm"]) == 0
    found = set(re.findall(r"\t(\w+)", capsys.readouterr().out))
    assert found >= {
        "vpdpwssd",
        "vdpbf16ps",
        "syscall",
        "ldtilecfg",
        "tileloadd",
        "tdpbf16ps",
        "tdpbssd",
        "tilerelease",
    }


class TileModel:
    """Emits scalar code for each instruction, from its text, by the pseudocode in Intel's manual."""

    def __call__(self, text, *operands):
        name, numbers = text.split()[0], [int(number) for number in re.findall(r"%tmm(\d)", text)]
        if signs := re.fullmatch(r"tdpb([su])([su])d", name):
            return self.integer_product(*signs.groups(), *numbers)
        return getattr(self, name)(*numbers, *operands)

    def ldtilecfg(self, address):
        self.configuration, self.memory = address, code.stack_memory(code.integer(8), 8 * 1024)

    def tilerelease(self):
        del self.memory

    def field(self, offset, bits):
        value = code.load(code.advance(self.configuration, offset, code.integer(8)), code.integer(bits))
        return Int(op("arith.extui", value, to=code.integer()))

    def rows(self, tile):
        return self.field(48 + tile, 8) * self.field(0, 8)  # With the palette 0, no tile has any.

    def row_bytes(self, tile):
        return self.field(16 + 2 * tile, 16)

    def at(self, tile, row, byte):
        return code.advance(self.memory, row * 64 + byte + tile * 1024, code.integer(8))

    def each_byte(self, tile, visit):
        code.repeat(0, self.rows(tile), 1, lambda i: code.repeat(0, self.row_bytes(tile), 1, lambda j: visit(i, j)))

    def tilezero(self, tile):
        self.each_byte(tile, lambda i, j: code.store(mlir.constant(0, code.integer(8)), self.at(tile, i, j)))

    def copy(self, tile, address, stride, is_load):
        def move(i, j):
            places = code.advance(address, i * Int(stride) + j, code.integer(8)), self.at(tile, i, j)
            source, into = places if is_load else places[::-1]
            code.store(code.load(source, code.integer(8)), into)

        self.each_byte(tile, move)

    def tileloadd(self, tile, address, stride):
        self.copy(tile, address, stride, is_load=True)

    def tilestored(self, tile, address, stride):
        self.copy(tile, address, stride, is_load=False)

    def tdpbf16ps(self, right, left, sums):
        def bf16(*place):
            bits = op("arith.extui", code.load(self.at(*place), code.integer(16)), to=code.integer(32))
            return op("arith.bitcast", op("arith.shli", bits, mlir.constant(16, bits.type)), to=ir.F32Type.get())

        def add(m, k, n):
            total = code.load(self.at(sums, m, n), ir.F32Type.get())
            for half in (0, 2):
                total = code.multiply_add(bf16(left, m, k * 4 + half), bf16(right, k, n + half), total)
            code.store(total, self.at(sums, m, n))

        self.each_sum(sums, left, add)

    def integer_product(self, left_sign, right_sign, right, left, sums):
        def byte(sign, *place):
            return op(f"arith.ext{sign}i", code.load(self.at(*place), code.integer(8)), to=code.integer(32))

        def add(m, k, n):
            total = code.load(self.at(sums, m, n), code.integer(32))
            for i in range(4):
                total = code.multiply_add(byte(left_sign, left, m, k * 4 + i), byte(right_sign, right, k, n + i), total)
            code.store(total, self.at(sums, m, n))

        self.each_sum(sums, left, add)

    def each_sum(self, sums, left, add):
        def row(m):
            steps, width = self.row_bytes(left) // 4, self.row_bytes(sums)
            code.repeat(0, steps, 1, lambda k: code.repeat(0, width, 4, lambda n: add(m, k, n)))

        code.repeat(0, self.rows(sums), 1, row)


@pytest.fixture
def used(monkeypatch):
    """Puts the model in the place of AMX, and gives the instructions that it has been asked for."""
    own, model, used = target.family()[supported_cpus()[0]], TileModel(), set()
    wide = replace(own, vector_bytes=64, registers=32, has_extensions=True, multiplies_by_lane=False)
    monkeypatch.setitem(target.CPUS, own.name, wide)
    monkeypatch.setattr(features, "has_tiles", lambda unit: mlir.constant(1, code.integer(1)))
    monkeypatch.setattr(tile_panels, "instruction", lambda text, *rest: (used.add(text.split()[0]), model(text, *rest)))
    monkeypatch.setattr(tile_panels.TilePanels, "features", ())
    return used


@pytest.mark.parametrize(("a", "b", "right"), [("u8", "i8", "n k"), ("i8", "u8", "k n")])
def test_the_tile_code_for_integers(a, b, right, used):
    check_integers(a, "m k", b, right, "modelled")
    assert f"tdpb{a[0]}{b[0]}d".replace("i", "s") in used


@pytest.mark.parametrize(("right", "is_frozen"), [("n k", False), ("k n", True)])
def test_the_tile_code_on_a_model_of_amx(right, is_frozen, used):
    text = f"fn f(x: bf16[m k], w: bf16[{right}]) -> bf16[m n] = einsum(x, w: m k, {right} -> m n)"
    product = shapescript.compile(text, name="modelled").f
    torch.manual_seed(0)
    for numbers in SIZES:
        x, w = (torch.randint(-2, 3, shape(axes, numbers)).bfloat16() for axes in ("m k", right))
        want = torch.einsum(f"mk,{right}->mn", x.double(), w.double()).bfloat16()
        for at_end in (True, False):
            weights = shapescript.freeze(w) if is_frozen else guarded(w, at_end)
            assert torch.equal(product(guarded(x, at_end), weights), want), numbers
    assert "tdpbf16ps" in used
