# Valid programs for `test_mutations.py`. Each stands alone, and a line of three dashes ends it.
devices cpu, cuda
## The side of an image.
dim S = 8
dim P = 2
dim N = (S / P) * (S / P)
dim Images = [b 1 S S]

## Cuts images into patches.
fn patches(img: u8 Images) -> Unit[b N P*P]:
    return img to Unit
        |> rearrange(b c (gh p) (gw q) -> b (gh gw) (p q c), p=P, q=P)

fn corner(img: [b 1 h w]) -> Images = img[:, :, :S, :S] as Images
# ---
dtype W = bf16
const EPS = 1e-5
const SCALE = 2 ** -3 / sqrt(4)
domain Angle = -pi..pi

fn turn(x: W Angle[n], eps = EPS, on = false, k: int = 2) -> f32 Finite[n]:
    y: W[n] = sin(x) * SCALE + eps * k
    return y to f32 as Finite

# ---
struct Linear(i, o):
    weight: [i o]
    bias: [o]

struct Net(d):
    0: Linear(d, 2*d)
    layers: Linear(d, d)[3]

fn linear(x: [... i], p: Linear(i, o)) -> [... o] = x @ p.weight + p.bias

fn run(x: [b d], net: Net(d)) -> [b 2*d]:
    for layer in net.layers:
        x = x |> linear(layer) |> gelu |> add(x, _)
    return linear(x + net.layers[-1].bias, net.0)

# ---
struct Cache(n, d):
    keys: [n d]
    ids: Index(n)[d]

fn put(mut rows: [n d], row: [d], t: int):
    rows[t] = row

fn step(mut rows: [n d], c: Cache(n, d)) -> Cache(n, d):
    for t in n:
        put(rows, c.keys[t], t)
    c.keys[0, 1:] = 0
    return Cache(keys=rows, ids=c.ids)

# ---
from layers import norm, D, Rows, Gain

fn twice(x: Rows, g: [D]) -> [b D] = norm(x, Gain(g)) |> norm(Gain(g=g))
# ---
extern fn power(x: [b n], rate: float) -> NonNeg[b (n // 2 + 1)] = "signal.power"
extern fn peaks(x: [n]) -> (Index(n)[?k], [?k]) = "signal.peaks"

fn highest(x: [b n]) -> []:
    at, heights = peaks(power(x, 2)[0])
    return max(heights * at)

# ---
@schedule(parallel=M, tile=(M=64, N=128))
fn mm[T](a: T[M K], b: T[K N]) -> T[M N] = [sum(a[i, :] * b[:, j]) to T for i in M, j in N]
# ---
fn pick[T: float](x: T[n], ids: i32[m]) -> T[m] = x[ids] / 2 - ones(T[m])
fn use(x: f16[n]) -> f16[n] = pick(x, arange(n) to i32)
# ---
fn smooth(x: [n], w: [K]) -> [(n - K + 1)] = [sum([x[i + k] * w[k] for k in K]) for i in (n - K + 1)]
fn curve(u: [n]) -> [max(n - 2, 0)] = u[2:] - 2 * u[1:-1] + u[:-2]
fn evens(u: [n]) -> [cdiv(n, 2)] = u[::2]
# ---
fn groups(x: [b n], P: size) -> [b ?g 4] = x as [b ?g*4] |> rearrange(b (g p) -> b g p, p=4) |> scale(P % 3)
fn odd(x: [(2*g + 1)]) -> [g] = x[1 : g + 1]
fn use(x: [7]) -> [3] = odd(x) + sum(groups(x[None, :4], min(2, 5)))
# ---
dim H = 2
dim Dh = 4

fn attend(x: [b n 3*H*Dh], keep: bool[b n]) -> [b H n Dh]:
    q, k, v = split(x, b n (3 H Dh) -> b H n Dh)
    scores = einsum(q, k: b H n Dh, b H m Dh -> b H n m) / sqrt(Dh)
    weights = masked_fill(scores, !causal[n m], -inf) |> where(keep as [b m], _, nan) |> softmax(over=m)
    return einsum(weights, v: b H n m, b H m Dh -> b H n Dh)

# ---
fn patterns(x: [b h=6 w], s: [n n], rest: [... w]) -> ([b 3 w 2], [], [w ...]):
    pooled = reduce(x, b (y 2) w -> b y w, max) |> repeat(b y w -> b y w r, r=2)
    return pooled, einsum(s: i i ->), rearrange(rest, ... w -> () w ... 1)[0, ..., 0]

# ---
fn search(x: [n d], limit = 0.5) -> ([n d], int):
    state = zeros([d])
    steps = 0
    for t in n:
        if any(state > limit) | steps >= 9:
            break
        elif t % 2 == 0 & !(limit < 0):
            state = tanh(state + x[t])
        else:
            state = -state ** 2
        x[t, :] = state
        steps = steps + 1
    if n == 0:
        return x, -1
    return x, steps

# ---
fn near(r: [n], K: size) -> ([?k], i64[K]):
    i, j = nonzero(abs(r[:, None] - r[None, :]) <= 0.2)
    return r[i] * r[j], nonzero(r != 0, size=K, fill=-1)

fn inked(x: [b h w]) -> [?k h w] = x[max(x, over=(h, w)) > 0]

# ---
fn choose(x: [b v], labels: Index(v)[b]) -> ([b], [b 2], i64[b v]):
    values, order = sort(x, over=v, descending=true)
    best, _ = topk(take_along(values, order, over=v), 2, over=v)
    x = scatter_add(x, argmin(x, over=v) % b, stop_gradient(x))
    return cross_entropy(x, labels, over=v, ignore=-100), best, one_hot(labels, v)

# ---
fn join(x: [b n], y: [m n]) -> [2 (b + m) (n + 3)]:
    z = concat(x, y @ eye(n), over=b) |> pad(1, 2, over=n, value=0.5)
    return stack(z, full([(b + m) (n + 3)], 1))

# ---
fn größe(θ: f64[b n], k: i8[n]) -> f64[b]:
    μ = θ - mean(θ, over=n) + var(θ) + logsumexp(θ, over=b) + prod(k // 3)
    θ = layer_norm(μ, over=n, eps=0.1) |> rms_norm(over=n) |> cumsum(over=b) |> flip(over=n) |> roll(-1, over=n)
    θ as Finite
    return clamp(θ, 0, 1_000) |> log_softmax(over=n) |> maximum(k) |> min(over=n)

# ---
fn settle(x: [n d], ids: i64[k], mask: bool[n], t: int) -> [n d]:
    while any(x > 1) & t < 1 << 4:
        t += 1
        for i in range(n - 1, 0, -2):
            if mask[i]:
                continue
            x[ids % n, 1:] /= 2
            if ~t ^ i == 3:
                return scatter_max(x, ids, cummax(x[ids], over=d))
    x[mask] = [atan2(j, t) for j in range(d)]
    return x

# ---
struct Layer(d):
    weight: [d d]
    bias: [d] = 0

fn plus[T](a: T[...], b: T[...]) -> T[...] = a + b

fn grow[T: float](mut layers: T Layer(d)[2], w: T[d d]) -> T Layer(d)[2]:
    layers[0].bias += scan(plus, w[0])
    layers[1] = Layer(w)
    return each(plus, [layers[1], layers[0]], [Layer(w * i) for i in 2])
