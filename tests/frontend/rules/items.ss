devices cpu, cuda
devices cpu  # E0202

fn before_its_dim(x: [Late]) -> Rows = x[None] as [Late=1 Late]  # E0201
dim Rows = [r Late]
dim Late = Early * 2
dim Early = 4
dim Early = 5  # E0202
dim Circle = Round + 1
dim Round = Circle  # E0203
dim Negative = 1 - Early  # E0402
dim Generic = n  # E0201
dim Fraction = 2.5  # E0402
dim f32 = 1  # E0205
dim Unit = 1  # E0205
dim for = 1  # E0205

dtype Narrow = bf16
dtype Again = Narrow
dtype Shaped = f32[2]  # E0306
const EPS = 1e-5
const SCALE = -1 / sqrt(Early) + max(EPS, 2 ** -3)
const NOTHING = 1 / 0  # E0302
domain Angle = -pi..pi
domain Half = 0..0.5
domain Empty = 1..0  # E0306

fn odd(x: [n]) -> [n] = even(x)
fn even(x: [n]) -> [n] = odd(x)  # E0203

# An axis can be called like a function, also like the one that it belongs to.
fn h(x: [h w]) -> [w] = sum(x, over=h)
fn w(x: [h w], k: size) -> [h] = rearrange(x, h w -> w h)[0]
fn k(x: [n]) -> [?k] = x[x > 0]

# Builtins can be shadowed.
fn mean(x: [n]) -> []:
    var = sum(x)
    return var
fn split(x: [n]) = x  # E0205
fn reserved(zeros: [n]) -> int = 1  # E0205

fn twice(x: [n], x: [n]) -> [n] = x  # E0202
fn untyped(x) = x  # E0306
fn shapeless(x: f16) = x  # E0306
fn out_of_order(x: Unit f16[n]) = x  # E0306
fn float_index(x: f32 Index(4)[n]) = x  # E0306
fn fresh_parameter(x: [?k]) = x  # E0306
fn two_blocks(x: [... ...]) = x  # E0306
fn block_from_nowhere(x: [n]) -> [...] = x  # E0306
fn unbound_result(x: [n]) -> [m] = x  # E0201
fn float_axis(x: [EPS]) = x  # E0402
fn unreadable(x: [(n + m)], y: [n]) -> [n] = y  # E0413
fn only_in_a_domain(x: Index(v)[n]) -> i64[n] = x  # E0413
fn affine(x: [(2*g + 1)], y: [g*g]) -> [g] = x[:g]
fn named_like_a_dim(x: [Early=3], y: [Early]) -> [4] = y
fn defaults(x: Narrow Angle[n], eps = EPS, steps = 3, on = true, rate: float = 1, K: size = 2) -> float = eps * steps
fn tensor_default(x: [n] = 0) = x  # E0302
fn int_default(k: int = 0.5) = k  # E0302
fn no_result(x: [n]) = x  # E0401

fn generic[T, I: int](x: T[n], ids: I[m]) -> T[m] = x[ids] + zeros(T[m])
fn floats_only[T](x: T[n]) -> T[n] = x / 2  # E0303
fn narrowed[T: float](x: T[n]) -> T[n] = x / 2
fn not_narrowed[T: bool](x: T[n]) = x  # E0306
fn unused_variable[T](x: [n]) -> [n] = x  # E0306

extern fn power(x: [b n]) -> NonNeg[b (n // 2 + 1)] = "signal.power"
extern fn peaks(x: [n]) -> Index(n)[?k] = "signal.peaks"
extern fn unquoted(x: [n]) -> [n] = signal.power  # E0102

@schedule(parallel=(m, n), tile=(m=64, n=Early))
fn scheduled(a: [m j], c: [j n]) -> [m n] = a @ c
@schedule(tile=(m=0))  # E0504
fn no_tile(a: [m]) -> [m] = a
@schedule(unroll=m)  # E0504
fn no_setting(a: [m]) -> [m] = a
@inline  # E0504
fn no_decorator(a: [m]) -> [m] = a
