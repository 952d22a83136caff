"""Whole programs on every backend: control flow, structs, `mut`, generics and externs."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch

import shapescript
from shapescript import DomainError, DTypeError, ShapeError

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def module(backend):
    return lambda source, **options: shapescript.compile(source, backend=backend, **options)


def test_an_update_changes_no_other_name(module):
    source = """
fn f(x: [n]) -> ([n], [n], [n]):
    y = x * 1
    old = y
    y[1:] = y[:-1]
    x[0] = 9
    return old, y, x
"""
    x = torch.arange(4.0)
    assert [r.tolist() for r in module(source).f(x)] == [[0, 1, 2, 3], [0, 0, 1, 2], [9, 1, 2, 3]]
    assert x[0] == 0


def test_results_are_fresh(module):
    x = torch.ones(3)
    results = module("fn f(x: [n]) -> ([n], [n], [n], [n]):\n    y = x + 1\n    return x, x, y, y").f(x)
    assert len({tensor.data_ptr() for tensor in (x, *results)}) == 5


def test_a_slice_that_is_written_does_not_clamp(module):
    write = module("fn f(x: [n], at: size) -> [n]:\n    x[at : at + 2] = 1\n    return x").f
    assert write(torch.zeros(3), 1).tolist() == [0, 1, 1]
    with pytest.raises(DomainError, match="the slice 2:4 does not fit an axis of size 3"):
        write(torch.zeros(3), 2)


def test_loops_swap_break_and_count(module):
    source = """
fn fibonacci(start: i64[2], limit: int) -> (i64[], int):
    a, b = start[0], start[1]
    steps = 0
    for _ in 1000000000000:
        if b > limit:
            break
        a, b = b, a + b
        steps = steps + 1
    return a, steps
"""
    assert module(source).fibonacci(torch.tensor([0, 1]), 100) == (89, 11)


def test_branches_and_early_returns(module):
    source = """
fn f(x: [n], flip_it = false) -> [n]:
    if n == 0:
        return x
    elif all(x > 0):
        x = log(x)
        if flip_it:
            return flip(x)
    else:
        x = -x
    return x + 1
"""
    f, x = module(source).f, torch.tensor([1.0, 2])
    torch.testing.assert_close(
        [f(x), f(x, flip_it=True), f(-x), f(x[:0])], [x.log() + 1, x.log().flip(0), x + 1, x[:0]]
    )


LAYERS = """
struct Linear(i, o):
    weight: [o i]
    bias: [o]

struct Net(d):
    layers: Linear(d, d)[2]
    gain: float

struct Pair(d):
    0: Linear(d, d)
    2: Linear(d, d)

fn linear(x: [... i], p: Linear(i, o)) -> [... o] = einsum(x, p.weight: ... i, o i -> ... o) + p.bias

fn run(x: [b n d], net: Net(d)) -> [b n d]:
    for layer in net.layers:
        x = linear(x, layer) * net.gain
    return x

fn pick(x: [d], layers: Linear(d, d)[count], i: int) -> [d] = linear(x, layers[i]) + count
fn sequential(x: [b d], p: Pair(d)) -> [b d] = x |> linear(p.0) |> relu |> linear(p.2)
fn halved(p: Linear(i, o)) -> Linear(i, o) = Linear(weight=p.weight / 2, bias=p.bias)
"""


@torch.no_grad()
def test_structs_and_lists(module):
    m, x = module(LAYERS), torch.randn(2, 3, 4)
    layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(3))
    net = dataclasses.make_dataclass("Net", ["layers", "gain"])(layers[:2], 2)
    torch.testing.assert_close(m.run(x, net), layers[1](layers[0](x) * 2) * 2)
    torch.testing.assert_close(m.pick(x[0, 0], layers, -1), layers[2](x[0, 0]) + 3)
    torch.testing.assert_close(m.pick(x[0, 0], [dict(layers[0].named_parameters())], 0), layers[0](x[0, 0]) + 1)
    chain = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1])
    torch.testing.assert_close(m.sequential(x[0], chain), chain(x[0]))
    half = m.halved(m.Linear(weight=layers[0].weight, bias=layers[0].bias))
    assert isinstance(half, m.Linear) and torch.equal(half.weight, layers[0].weight / 2)


def test_errors_give_the_path(module):
    m, x, good = module(LAYERS), torch.randn(1, 1, 4), torch.nn.Linear(4, 4)
    with pytest.raises(
        ShapeError, match=r"`net.layers\[1\].weight` of `run` should be \[o=d i=d\] = \(4, 4\), got shape \(5, 4\)"
    ):
        m.run(x, {"layers": [good, torch.nn.Linear(4, 5)], "gain": 1.0})
    with pytest.raises(
        ShapeError, match=r"`net.layers` of `run` should be Linear\(d, d\)\[2\], with 2 elements, got 1"
    ):
        m.run(x, {"layers": [good], "gain": 1.0})
    with pytest.raises(DTypeError, match=r"`net` of `run` should be Net.*has no `gain`"):
        m.run(x, {"layers": [good, good]})
    with pytest.raises(DomainError, match="index 0 is out of range for an axis of size 0"):
        m.pick(x[0, 0], [], 0)


@pytest.mark.parametrize("shape", [(4,), (3, 4), (2, 0, 3, 4)])
@torch.no_grad()
def test_any_number_of_leading_axes(module, shape):
    layer, x = torch.nn.Linear(4, 2), torch.randn(shape)
    torch.testing.assert_close(module(LAYERS).linear(x, layer), layer(x))


def test_domains_inside_lists(module):
    f = module("struct S:\n    p: Unit[2]\nfn f(items: S[n]) -> int = n").f
    with pytest.raises(
        DomainError, match=r"argument `items\[1\].p` of `f` should be Unit .* got values in \[0, 1.0000001"
    ):
        f([{"p": torch.zeros(2)}, {"p": torch.tensor([0, 1 + 1e-7])}])


def test_a_domain_holds_its_own_ends(module):
    f = module("domain Angle = -pi..pi\nfn f(x: Angle[n]) -> [n] = x").f
    assert f(torch.tensor([-torch.pi, torch.pi])).shape == (2,)
    with pytest.raises(DomainError, match="got NaN"):
        f(torch.tensor([torch.nan]))


def test_index_checks_cannot_be_turned_off(module):
    m = module("fn f(x: Unit[n], ids: Index(n)[k]) -> [k] = x[ids]", value_checks="off")
    assert m.f(torch.tensor([7.0]), torch.tensor([0])) == 7
    with pytest.raises(DomainError, match=r"Index\(n\) \(integers in \[0, 1\)\), got values in \[1, 1\]"):
        m.f(torch.tensor([7.0]), torch.tensor([1]))


CACHE = """
fn remember(mut cache: [n d], row: [d], at: size) -> [d]:
    cache[at] = row
    return sum(cache[: at + 1] as [?seen d], over=seen)

fn layered(mut caches: [2 n d], row: [d], at: size) -> [d]:
    for layer in 2:
        row = row + remember(caches[layer], row, at)
    return row

fn swap(mut a: [n], mut b: [n]):
    a, b = b, a

fn drain(mut a: [n]) -> [n]:
    old = a
    old[0] = 5
    a = zeros([n])
    return old
"""


@pytest.mark.parametrize(
    "make", [lambda: torch.zeros(3, 2), lambda: torch.zeros(2, 3).T, lambda: np.zeros((3, 2), np.float32)]
)
def test_mut_changes_the_callers_tensor(module, make):
    remember, cache = module(CACHE).remember, make()
    remember(cache, torch.ones(2), 0)
    assert remember(cache, torch.tensor([2.0, 3]), 1).tolist() == [3, 4]
    assert cache.tolist() == [[1, 1], [2, 3], [0, 0]]
    assert isinstance(cache, np.ndarray) or cache._version == 2


def test_mut_through_calls_and_swaps(module):
    m, caches = module(CACHE), torch.zeros(2, 2, 1)
    assert m.layered(caches, torch.ones(1), 1) == 4 and caches.flatten().tolist() == [0, 1, 0, 2]
    a, b = torch.zeros(3), torch.ones(3)
    assert m.swap(a, b) is None and a.all() and not b.any()
    assert m.drain(a).tolist() == [5, 1, 1] and not a.any()


def test_mut_with_results_and_values_that_are_views(module):
    source = """
fn f(mut a: [n m], mut b: [n*m]) -> [1 n m]:
    old = a
    a, b = rearrange(b, (n m) -> n m), rearrange(a, n m -> (n m))
    return old[None]
"""
    a, b = torch.zeros(2, 3), torch.ones(6)
    assert torch.equal(module(source).f(a, b), torch.zeros(1, 2, 3)) and a.all() and not b.any()


def test_mut_may_not_overlap(module):
    swap, x = module(CACHE).swap, torch.arange(4.0)
    with pytest.raises(ShapeError, match="shares memory with `b`"):
        swap(x[:3], x[1:])
    with pytest.raises(ShapeError, match="elements share memory"):
        swap(x[:1].expand(2), x[2:])
    with pytest.raises(DTypeError, match="exactly f32"):
        swap(x.double(), x)
    swap(x[::2], x[1::2])
    assert x.tolist() == [1, 0, 3, 2]


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int16, torch.uint8]
)
def test_dtype_variables(module, dtype):
    product = module("@schedule(parallel=m, tile=(n=8))\nfn f[T](a: T[m k], b: T[k n]) -> T[m n] = a @ b").f
    a, b = torch.randint(0, 9, (9, 5)).to(dtype), torch.randint(0, 9, (5, 21)).to(dtype)
    assert torch.equal(product(a, b), (a.double() @ b.double()).long().to(dtype))
    with pytest.raises(DTypeError, match="`b` of `f` should hold T = "):
        product(a, b.to(torch.int8))


def test_sizes_are_solved_and_bound(module):
    source = """
dim P = 2
fn pairs(x: [(g*P + 1)]) -> [g] = reduce(x[1:], (g p) -> g, sum, p=P)
fn halves(x: [n]) -> [?g] = reduce(x as [?h*P], (h p) -> h, max, p=P)
"""
    m = module(source)
    assert m.pairs(torch.arange(5.0)).tolist() == [3, 7] and m.halves(torch.arange(4.0)).tolist() == [1, 3]
    with pytest.raises(ShapeError, match=r"got shape \(4,\)"):
        m.pairs(torch.ones(4))
    with pytest.raises(ShapeError, match=r"got shape \(5,\)"):
        m.halves(torch.ones(5))
    assert module(source, define={"P": 4}).pairs(torch.arange(5.0)).tolist() == [10]


def test_extern(module):
    source = """
extern fn distinct(x: [n]) -> NonNeg[?k] = "torch.unique"
extern fn same_length(x: [n]) -> [n] = "torch.unique"
extern fn missing(x: [n]) -> [n] = "torch.nothing"
extern fn length(a: float, b: float) -> float = "math.hypot"
fn f(x: [n]) -> [?k] = distinct(x * 2) + length(3, 4)
"""
    m, x = module(source), torch.tensor([2.0, 1, 2])
    assert m.f(x).tolist() == [7, 9]
    with pytest.raises(DomainError, match=r"model.ss:2:11: the result of `distinct` should be NonNeg"):
        m.f(-x)
    with pytest.raises(ShapeError, match=r"the result of `same_length` should be \[n\] = \(3,\), got shape \(2,\)"):
        m.same_length(x)
    with pytest.raises(ImportError, match=r"cannot find `torch.nothing`"):
        m.missing(x)


def test_names_stay_text(module):
    source = """
## Says "hi" \\ and {0}.
fn max(lambda: [class], torch: [class], tl = 2, größe: size = 1) -> [class]:
    F, _ss = lambda * tl, torch + größe
    return rearrange(F + _ss, pattern -> pattern 1)[:, 0]
"""
    f = module(source, name='a "b"\\ é').max
    assert f(torch.ones(1), **{"torch": torch.ones(1)}) == 4 and f.__doc__ == 'Says "hi" \\ and {0}.'


def test_two_layer_lstm_generates_inside_one_call(backend):
    m = shapescript.load(EXAMPLES / "lstm.ss", {"Words": 11, "Embedded": 5, "Units": 7}, backend=backend)
    torch.manual_seed(1)
    table, cells, head = torch.randn(11, 5), [torch.nn.LSTMCell(5, 7), torch.nn.LSTMCell(7, 7)], torch.randn(7, 11) * 9
    words, states = [3, 1, 4], [None, None]
    with torch.no_grad():
        for step in range(8):
            states[0] = cells[0](table[words[step]], states[0])
            states[1] = cells[1](states[0][0], states[1])
            words += [int((states[1][0] @ head).argmax())] * (step >= 2)
        model = {"table": table, "first": cells[0], "second": cells[1], "head": head}
        assert m.generate(torch.tensor([[3, 1, 4]]), model, 6).tolist() == [words]
