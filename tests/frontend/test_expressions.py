"""The type of each expression, or the codes that it gives. A row is `expression => outcome`."""

import pytest

from shapescript.frontend.program import analyse
from shapescript.frontend.source import Source
from shapescript.frontend.typed.types import show

PROGRAM = """
dim D = 32
dim H = 4
dim Dh = D / H
dim S = 16
dim Dt = 64
dim Dc = 64
dim Eight = 8
dim One = 1
dim Images = [b 1 S S]
dtype W = bf16
const EPS = 1e-5
const THREE = 3
domain Angle = -pi..pi
domain Negative = -inf..0

struct Linear(i, o):
    weight: [i o]
    bias: [o]

struct Pair:
    0: [D]
    axis: [H]

fn same(x: [p q]) -> [p q] = x
fn first(x: [p], y: [p]) -> [p] = x
fn halves(x: [2*g]) -> [g 2] = rearrange(x, (g two) -> g two, two=2)
fn shorter(x: [(g + 1)]) -> [g] = x[1:]
fn last(x: [... e]) -> [...] = x[..., -1]
fn both(x: [... e], y: [... e]) -> [... e] = x + y
fn kept(x: [p]) -> [?k] = x[x > 0]
fn kept_twice(x: [p]) -> ([?k], [?k]):
    y = kept(x)
    return y, y
fn added(xy: ([p], [p])) -> [p] = xy[0] + xy[1]
fn mm[T](a: T[p q], c: T[q r]) -> T[p r] = a @ c
fn halved[T: float](a: T[p]) -> T[p] = a / 2
fn shifted(x: [p], axis = 1, by = 0.5) -> [p] = x + by * axis
fn blank(size: size) -> [size] = zeros([size])
fn share(x: Unit[p]) -> [] = mean(x)
fn at(x: [p], ids: Index(p)[q]) -> [q] = x[ids]

fn f(x: [b n D], bn: [b n], mn: [m n], nm: [n m], u: [n], v: [m], d: [D], dd: [D D], dt: [Dt], dc: [Dc], z: [],
     img: u8 Images, photo: [b 1 h w], qk: [b H n key=n], kq: [b H key=n n], keep: bool[b n], unit: Unit[n],
     pos: Pos[n], ids: Index(n)[m], ints: i64[n], small: i8[n], half: f16[n], rest: [... D], lin: Linear(D, 3*D),
     layers: Linear(D, D)[H], pair: Pair, K: size, count: int, rate: float, flag: bool):
    value = {}
    result = value
"""

SIZES = """
zeros([(n + 1)]) + zeros([(1 + n)])              => [(n + 1)]
zeros([H*Dh]) + d                                => [D]
zeros([((n + 7) // 8)]) + zeros([cdiv(n, 8)])    => [((n + 7) // 8)]
zeros([(n % 2 + n // 2 * 2)]) + u                => [n]
zeros([min(n, m)]) + zeros([min(m, n)])          => [min(m, n)]
zeros([max(n, 0)])                               => [n]
zeros([b, n, 3*D, THREE, r=S])                   => [b n 3*D THREE=3 r=S]
zeros([(2 * n / 2)])                             => [n]
zeros([(n / 2)])                                 => E0403
zeros([(D / 5)])                                 => E0403
zeros([(n // 0)])                                => E0402
zeros([(H - D)])                                 => E0402
zeros([EPS])                                     => E0402
zeros([count])                                   => E0402
zeros([2.5])                                     => E0402
zeros([?k])                                      => E0306
zeros([nowhere])                                 => E0201
zeros([n + 1])                                   => E0102
zeros([4000000000 4000000000])                   => E0402
dt + dc                                          => [Dt] W0401
zeros([Dh]) + zeros([Eight])                     => [Dh] W0401
d + zeros([32])                                  => [D]
1 / sqrt(Dh)                                     => float
max(n, 1) + cdiv(n, 2)                           => int
max(D / H, n)                                    => int
n |> max(1)                                      => int
n * 9223372036854775807 * 2                      => E0304
max(rate, 1)                                     => E0104
max(u, u)                                        => E0104
"""

BROADCASTING = """
x + 1                                            => [b n D]
z * x                                            => [b n D]
x - bn                                           => [b n D]
d + x                                            => [b n D]
x + zeros([1])                                   => [b n D]
x + zeros([H*Dh])                                => [b n D]
x + zeros([b 1 D])                               => [b n D]
u[:, None] - u[None, :]                          => [n n]
u[:, None] * v[None, :]                          => [n m]
(u as [left=n]) + (u as [right=n])               => [left=n]
(u as [left=n]) + bn                             => [b left=n]
u[0:] + (u as [right=n])                         => [right=n]
rest + d                                         => [... D]
rest - mean(rest, over=D)                        => [... D]
bn + mn                                          => E0404
u + zeros([One])                                 => E0404
qk + kq                                          => E0404
x + zeros([D n])                                 => E0404
x + v                                            => E0404
zeros([b Dt]) + dc                               => E0404
rest + zeros([b D])                              => E0404
rest + zeros([1 D])                              => E0404
dd + d                                           => E0406
masked_fill(qk, keep, 0)                         => [b H n key=n] W0402
where(keep, qk, 0)                               => [b H n key=n] W0402
masked_fill(qk, keep as [b key], 0)              => [b H n key=n]
masked_fill(qk, keep[:, None, :, None], 0)       => [b H n key=n]
masked_fill(qk, causal[n key], 0)                => [b H n key=n]
"""

FINDING_AXES = """
sum(x, over=n)                                   => [b D]
sum(x, over=(D, b))                              => [n]
sum(x)                                           => []
max(x, n)                                        => [b D]
sum(qk, over=n)                                  => [b H key=n]
sum(zeros([b H*Dh]), over=D)                     => [b]
sum(zeros([b 2*n]), over=2*n)                    => [b]
sum(rest, over=D)                                => [...]
softmax(u)                                       => [n]
sum(dt, over=Dc)                                 => E0405
sum(x, over=m)                                   => E0405
sum(x, over=0)                                   => E0405
sum(x, over=-1)                                  => E0405
sum(zeros([b 3]), over=3)                        => E0405
sum(rest, over=b)                                => E0405
sum(dd, over=D)                                  => E0406
sum(x, over=(n, n))                              => E0406
softmax(x)                                       => E0301
softmax(last(rest))                              => E0301
"""

DTYPES = """
ints + u                                         => [n]
ints + half                                      => f16[n]
(u > 0) + small                                  => i8[n]
half * 2.5                                       => f16[n]
small + 127                                      => i8[n]
small + count                                    => i8[n]
small * 0.5                                      => [n]
keep * 0.5                                       => [b n]
keep + 1                                         => i64[b n]
ints / ints                                      => [n]
ints // 2 % 3                                    => i64[n]
sum(small)                                       => i64[]
cumsum(small)                                    => i64[n]
u to W                                           => bf16[n]
u to i32                                         => i32[n]
count / 2                                        => float
count + flag                                     => int
mm(bn to f16, nm to f16)                         => f16[b m]
halved(half)                                     => f16[n]
half + u                                         => E0303
small + ints                                     => E0303
mean(ints)                                       => E0303
!u                                               => E0303
u & u                                            => E0303
mm(bn to f16, nm)                                => E0303
mm(keep, nm > 0)                                 => E0303
halved(ints)                                     => E0303
first(half, u)                                   => E0303
small + 128                                      => E0304
img - -1                                         => E0304
ints // 0                                        => E0304
9223372036854775808                              => E0304
-9223372036854775808                             => int
"""

CLAIMS_AND_DOMAINS = """
photo as Images                                  => [b 1 S S]
img as [m 1 h w]                                 => u8[m 1 h w]
unit as [m]                                      => Unit[m]
half as Angle                                    => f16 Angle[n]
ints as Index(m)                                 => Index(m)[n]
bn as [b ?g*H]                                   => [b ?g*H]
u as [?g] |> add(zeros([g]))                     => [?g]
u as [D=n] |> add(zeros([D]))                    => E0404
img to Unit                                      => Unit[b 1 S S]
keep to f16 Unit                                 => f16 Unit[b n]
d as [S]                                         => E0410
u as [n 1]                                       => E0410
u as f16                                         => E0410
u as Index(n)                                    => E0410
pos as Negative                                  => E0410
zeros([2*n]) as [(2*m + 1)]                      => E0410
zeros([3 4]) as [n n]                            => E0410
zeros([n n]) as [3 4]                            => E0410
zeros([3 4]) as [?g ?g]                          => E0410
rest as [b D]                                    => E0410
u as [?g*?e]                                     => E0413
u as [?n]                                        => E0202
u as [?D]                                        => E0202
u to Unit                                        => E0307
u to [m]                                         => E0307
arange(n)                                        => Index(n)[n]
argmax(x, over=D)                                => Index(D)[b n]
argmin(bn)                                       => Index(b*n)[]
sort(u)                                          => ([n], Index(n)[n])
topk(bn, K, over=n)                              => ([b K], Index(n)[b K])
nonzero(keep)                                    => (Index(b)[?k], Index(n)[?k])
nonzero(u > 0, size=K)                           => i64[K]
unit[ids]                                        => Unit[m]
unit[1:][0]                                      => Unit[]
repeat(unit, n -> n 2)                           => Unit[n 2]
unit * 1                                         => [n]
unit to f32                                      => [n]
unit to f64                                      => f64[n]
share(unit)                                      => []
at(u, ids)                                       => [m]
at(pad(u, 0, 1), ids)                            => [m]
share(pos)                                       => E0305
at(v, ids)                                       => E0305
at(u, ids + 0)                                   => E0305
"""

CALLS = """
same(mn)                                         => [m n]
first(u as [left=n], u)                          => [left=n]
first(y=u, x=u)                                  => [n]
halves(d)                                        => [(D / 2) 2]
halves(zeros([4*n]))                             => [2*n 2]
shorter(pad(u, 1, 0))                            => [n]
last(x)                                          => [b n]
last(d)                                          => []
last(rest)                                       => [...]
both(x, x)                                       => [b n D]
kept(u)                                          => [?k]
added(kept_twice(u))                             => [?k]
shifted(u, by=2, axis=count)                     => [n]
blank(n + 1)                                     => [(n + 1)]
u |> first(u) |> shifted                         => [n]
bn |> sub(x, _) to f16                           => f16[b n D]
Linear(weight=nm, bias=v)                        => Linear(n, m)
Pair(d, axis=zeros([H])).0                       => [D]
x @ lin.weight + lin.bias                        => [b n o=3*D]
layers[-1].bias                                  => [o=D]
first(u, v)                                      => E0401
same(u)                                          => E0401
last(z)                                          => E0401
both(x, dd)                                      => E0401
same(rest)                                       => E0401
Linear(weight=nm, bias=u)                        => E0401
halves(u)                                        => E0403
shorter(u)                                       => E0403
kept(u) + kept(u)                                => E0404
blank(count)                                     => E0402
blank(-1)                                        => E0402
shifted(u, axis=0.5)                             => E0302
first(u, 1)                                      => E0302
first(u)                                         => E0301
first(u, u, u)                                   => E0301
first(u, x=u)                                    => E0301
first(y=u, u)                                    => E0301
u |> first(_, _)                                 => E0201
lin.gain                                         => E0207
layers[H]                                        => E0411
u(1)                                             => E0206
relu                                             => E0206
"""

OPERATORS = """
u > 0 & u < 1 | !(u == 2)                        => bool[n]
-u ** 2 * pi + inf - nan                         => [n]
u + u to f16                                     => f16[n]
u |> relu as Pos to f64 |> exp                   => f64[n]
0 < u < 1                                        => E0102
u as [m] + v                                     => E0102
u |> relu + 1                                    => E0102
1.                                               => E0102
[1, 2]                                           => E0104
"""

PATTERNS = """
rearrange(x, b n (H e) -> b H n e)                           => [b H n e=(D / H)]
rearrange(img, b c (gh p) (gw q) -> b (gh gw) (p q c), p=4, q=4) => u8[b (S*S / 16) 16]
rearrange(x, ... e -> e (...))                               => [e=D b*n]
rearrange(rest, ... (two e) -> two ... e, two=2)             => [two=2 ... e=(D / 2)]
rearrange(img, b 1 y z -> b y () z 1)                        => u8[b y=S 1 z=S 1]
rearrange(d, (axis j) -> axis j, axis=H) |> sum(over=j)      => [axis=H]
rearrange(u, j -> j) |> add(zeros([j]))                      => [j=n]
reduce(x, b n (e 2) -> b e, max)                             => [b e=(D / 2)]
reduce(keep, b n ->, any)                                    => bool[]
repeat(u, n -> r n 2, r=3)                                   => [r=3 n 2]
repeat(u, n -> n m D)                                        => [n m D]
split(d, (2 H e) -> H e)[1]                                  => [H e=(D / 2 / H)]
split(x, b n (2 e) -> e b n)[0] |> sum(over=e)               => [b n]
einsum(x, x: b n D, b j D -> b n j)                          => [b n j=n]
einsum(u, nm, v: n, n m, m ->)                               => []
einsum(z, u: , n -> n)                                       => [n]
einsum(dd: i i -> i)                                         => [i=D]
einsum(x, d: b n (H e), (H e) -> (b n) H)                    => [b*n H]
x |> einsum(d: ... D, D -> ...)                              => [b n]
rearrange(x, b n S -> b n S)                                 => E0407
rearrange(u, m -> m)                                         => E0407
rearrange(x, b n -> n b)                                     => E0407
rearrange(x, b n D -> b n)                                   => E0407
rearrange(u, n -> n r)                                       => E0407
rearrange(d, (i j) -> i j)                                   => E0407
rearrange(d, (H j) -> H j, H=2)                              => E0407
rearrange(dd, i i -> i)                                      => E0407
rearrange(rest, a D -> D a)                                  => E0407
reduce(x, b n D -> b, median)                                => E0407
split(x, b n D -> b n D)                                     => E0407
einsum(dd: D D -> D)                                         => E0407
einsum(qk: b H n n -> b)                                     => E0407
einsum(u, v: i, i ->)                                        => E0407
einsum(u, v: i -> i)                                         => E0407
rearrange(u, (i j) -> i j, j=2)                              => E0403
rearrange(d, (i j) -> i j, j=5)                              => E0403
einsum(qk: b H key j -> b)                                   => E0408
rearrange(nm, m n -> n m)                                    => E0408
"""

INDEXING = """
x[0]                                             => [n D]
x[:, -1]                                         => [b D]
x[..., count]                                    => [b n]
x[:, None, ..., None]                            => [b 1 n D 1]
rest[..., :H]                                    => [... H]
photo[:, :, :S]                                  => [b 1 min(h, S) w]
u[2:] + u[:-2] + u[1:-1]                         => [max(n - 2, 0)]
u[::2] + zeros([cdiv(n, 2)])                     => [((n + 1) // 2)]
u[1:][1:][:-1] + u[3:]                           => [max(n - 3, 0)]
u[:8][:4] + u[:4]                                => [min(n, 4)]
u[::2][::2] + u[::4]                             => [((n + 3) // 4)]
u[]                                              => E0102
u[-3:]                                           => [min(n, 3)]
u[0:]                                            => [n]
d[40:]                                           => [0]
nm[ids]                                          => [m m]
x[:, ids]                                        => [b m D]
x[ids[:, None], ints[None, :]]                   => [m n D]
x[ids, :, ids]                                   => [m n]
x[0, :, ids]                                     => [n m]
x[keep]                                          => [?k D]
x[:, u > 0]                                      => [b ?k D]
[sum(bn[i, :] * nm[:, j]) for i in b, j in m]    => [b m]
[[u[i] * j for j in 3] for i in n]               => [n 3]
[sum([u[i + k] for k in K]) for i in (n - K + 1)] => [(n + 1 - K)]
[u[i:i + 2] for i in n - 1]                      => [(n - 1) 2]
[i for i in n]                                   => Index(n)[n]
d[D]                                             => E0411
d[-33]                                           => E0411
u[n]                                             => E0411
[u[i - 1] for i in n]                            => E0411
[u[i + 1] for i in n]                            => E0411
[d[-i] for i in D]                               => E0411
u[0, 0]                                          => E0412
u[::-1]                                          => E0412
u[::K]                                           => E0412
u[-K:]                                           => E0412
x[..., 0, ...]                                   => E0412
rest[0]                                          => E0412
x[u > 0]                                         => E0412
u[:count]                                        => E0402
u[0.5]                                           => E0303
u[u]                                             => E0303
x[ids, ints]                                     => E0404
[u[:i] for i in n]                               => E0413
[kept(u) for i in n]                             => E0413
[u[n] for n in m]                                => E0206
[0 for D in m]                                   => E0206
[0 for K in m]                                   => E0503
"""

BUILTINS = """
x @ d                                            => [b n]
u @ nm                                           => [m]
u @ u                                            => []
qk @ zeros([H n m])                              => [b H n m]
ones(i64[n]) + full([n], 2)                      => [n]
eye(n)                                           => [n n]
causal[n m]                                      => bool[n m]
concat(bn, mn, over=m)                           => [(b + m) n]
stack(u, u, u)                                   => [3 n]
pad(x, 1, K, over=n, value=-inf)                 => [b (K + n + 1) D]
roll(x, count, over=n) |> flip(over=(b, D))      => [b n D]
layer_norm(x, over=D, eps=EPS)                   => [b n D]
take_along(x, argmax(x, over=n)[:, None], over=n) => [b 1 D]
one_hot(ids, n)                                  => i64[m n]
scatter_add(nm, ids, zeros([m m]))               => [n m]
cross_entropy(mn, ids, over=n, ignore=-100)      => [m]
clamp(x, 0, d)                                   => [b n D]
bn @ mn                                          => E0409
z @ u                                            => E0409
concat(bn, nm, over=b)                           => E0404
concat(u, u, over=n, over=n)                     => E0202
stack(u, v)                                      => E0404
scatter_add(nm, ids, nm)                         => E0401
topk(d, 33)                                      => E0411
argmax(d[D:])                                    => E0414
"""

ROWS = [
    tuple(side.strip() for side in row.split("=>"))
    for table in (
        SIZES,
        BROADCASTING,
        FINDING_AXES,
        DTYPES,
        CLAIMS_AND_DOMAINS,
        CALLS,
        OPERATORS,
        PATTERNS,
        INDEXING,
        BUILTINS,
    )
    for row in table.strip().splitlines()
]


@pytest.mark.parametrize(("expression", "outcome"), ROWS, ids=[expression for expression, _ in ROWS])
def test_outcome(expression, outcome):
    program = analyse(Source("f.ss", PROGRAM.format(expression)))
    found = [d.code for d in program.diagnostics]
    if all(d.severity == "warning" for d in program.diagnostics):
        *_, result, _ = program.main.functions["f"].instance(()).body
        found.insert(0, show(result.value.type))
    assert " ".join(found) == outcome
