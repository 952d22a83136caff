# Layers. Each struct has the keys of the `torch.nn` module of its name, so such a module can be passed as it is.
# The weights, of the dtype `W`, are converted to the dtype `T` of the activations as they are read.

struct Linear(i, o):
    weight: [o i]
    bias: [o] = 0

## A `Linear` that never has a bias.
struct Projection(i, o):
    weight: [o i]

struct Embedding(n, d):
    weight: [n d]

fn linear[T: float, W: float](x: T[... i], p: W Linear(i, o)) -> T[... o]:
    return einsum(x, p.weight to T: ... i, o i -> ... o) + (p.bias to T)

fn project[T: float, W: float](x: T[... i], p: W Projection(i, o)) -> T[... o]:
    return einsum(x, p.weight to T: ... i, o i -> ... o)

fn embed[W: float](ids: Index(n)[...], p: W Embedding(n, d)) -> W[... d] = p.weight[ids]

## The score of each row of the table, for a model whose last layer is tied to its embedding.
fn unembed[T: float, W: float](x: T[... d], p: W Embedding(n, d)) -> T[... n]:
    return einsum(x, p.weight to T: ... d, n d -> ... n)

# Norms

struct LayerNorm(d):
    weight: [d]
    bias: [d] = 0

struct RMSNorm(d):
    weight: [d]

struct GroupNorm(c):
    weight: [c]
    bias: [c]

struct BatchNorm(c):
    weight: [c]
    bias: [c]
    running_mean: [c]
    running_var: [c]

fn layernorm[T: float, W: float](x: T[... d], p: W LayerNorm(d), eps = 1e-5) -> T[... d]:
    return layer_norm(x, over=d, eps=eps) * (p.weight to T) + (p.bias to T)

fn rmsnorm[T: float, W: float](x: T[... d], p: W RMSNorm(d), eps = 1e-5) -> T[... d]:
    return rms_norm(x, over=d, eps=eps) * (p.weight to T)

## Normalises each of `groups` runs of channels. Their number must divide `c`.
fn groupnorm[T: float, W: float](x: T[b c ...], p: W GroupNorm(c), groups: size, eps = 1e-5) -> T[b c ...]:
    members = c // groups
    grouped = x as [b groups*members ...] |> rearrange(b (groups m) ... -> b groups m ..., m=members)
    centred = grouped - reduce(grouped, b groups m ... -> b groups, mean)
    normal = centred * rsqrt(reduce(square(centred), b groups m ... -> b groups, mean) + eps)
    return (rearrange(normal, b groups m ... -> b (groups m) ...) as [b c ...]) * (p.weight to T) + (p.bias to T)

## Normalises with the running statistics, as a module does in evaluation mode.
fn batchnorm[T: float, W: float](x: T[b c ...], p: W BatchNorm(c), eps = 1e-5) -> T[b c ...]:
    return (x - (p.running_mean to T)) * (p.weight * rsqrt(p.running_var + eps) to T) + (p.bias to T)

## Normalises with the statistics of this batch. It also returns `p`, with its running statistics moved towards them.
fn batchnorm_training[T: float, W: float](
    x: T[b c ...], p: W BatchNorm(c), momentum = 0.1, eps = 1e-5
) -> (T[b c ...], W BatchNorm(c)):
    n, centre = sum(ones(i64[b ...])), reduce(x, b c ... -> c, mean)
    spread = reduce(square(x - centre), b c ... -> c, mean)
    y = (x - centre) * (rsqrt(spread + eps) * (p.weight to T)) + (p.bias to T)
    p.running_mean += momentum * (stop_gradient(centre to W) - p.running_mean)
    p.running_var += momentum * (stop_gradient(spread to W) * (n / (n - 1) to W) - p.running_var)
    return y, p

# Convolutions. With groups, `i` is the number of input channels in one group.

struct Conv1d(i, o, k):
    weight: [o i k]
    bias: [o] = 0

struct Conv2d(i, o, k):
    weight: [o i k k]
    bias: [o] = 0

struct Conv3d(i, o, k):
    weight: [o i k k k]
    bias: [o] = 0

struct ConvTranspose2d(i, o, k):
    weight: [i o k k]
    bias: [o] = 0

fn conv1d[T: float, W: float](
    x: T[b groups*i w], p: W Conv1d(i, o, k), stride: size = 1, padding: size = 0, dilation: size = 1, groups: size = 1
) -> T[b o w=((w + 2*padding - dilation*(k - 1) - 1) // stride + 1)]:
    y = conv(x, p.weight to T, over=w, stride=stride, padding=padding, dilation=dilation, groups=groups)
    return y + (p.bias to T)[None, :, None]

fn conv2d[T: float, W: float](
    x: T[b groups*i h w],
    p: W Conv2d(i, o, k),
    stride: size = 1,
    padding: size = 0,
    dilation: size = 1,
    groups: size = 1,
) -> T[b o h=((h + 2*padding - dilation*(k - 1) - 1) // stride + 1) w=((w + 2*padding - dilation*(k - 1) - 1) // stride + 1)]:
    y = conv(x, p.weight to T, over=(h, w), stride=stride, padding=padding, dilation=dilation, groups=groups)
    return y + (p.bias to T)[None, :, None, None]

fn conv3d[T: float, W: float](
    x: T[b i d h w], p: W Conv3d(i, o, k), stride: size = 1, padding: size = 0
) -> T[b o d=((d + 2*padding - k) // stride + 1) h=((h + 2*padding - k) // stride + 1) w=((w + 2*padding - k) // stride + 1)]:
    y = conv(x, p.weight to T, over=(d, h, w), stride=stride, padding=padding)
    return y + (p.bias to T)[None, :, None, None, None]

## `extra` is PyTorch's `output_padding`.
fn conv_transpose2d[T: float, W: float](
    x: T[b i h w], p: W ConvTranspose2d(i, o, k), stride: size = 1, padding: size = 0, extra: size = 0
) -> T[b o h=((h - 1)*stride - 2*padding + k + extra) w=((w - 1)*stride - 2*padding + k + extra)]:
    y = conv_transpose(x, p.weight to T, over=(h, w), stride=stride, padding=padding, output_padding=extra)
    return y + (p.bias to T)[None, :, None, None]

# Attention. `h` counts the heads of the keys. Where several heads of queries share one, `...` is their axis.

fn attention[T: float](q: T[b h ... n d], k: T[b h m d], v: T[b h m e]) -> T[b h ... n e]:
    return einsum(q, k: b h ... n d, b h m d -> b h ... n m)
        |> scale(1 / sqrt(d))
        |> softmax(over=m)
        |> einsum(v: b h ... n m, b h m e -> b h ... n e)

## Each query sees only the keys that are true in `seen`, which is how padding is hidden.
fn masked_attention[T: float](q: T[b h ... n d], k: T[b h m d], v: T[b h m e], seen: bool[b m]) -> T[b h ... n e]:
    return einsum(q, k: b h ... n d, b h m d -> b h ... n m)
        |> scale(1 / sqrt(d))
        |> masked_fill(!seen, -inf)
        |> softmax(over=m)
        |> einsum(v: b h ... n m, b h m e -> b h ... n e)

## The queries are the last `n` of the `m` positions, and each sees the keys up to its own.
fn causal_attention[T: float](q: T[b h ... n d], k: T[b h m d], v: T[b h m e]) -> T[b h ... n e]:
    return einsum(q, k: b h ... n d, b h m d -> b h ... n m)
        |> scale(1 / sqrt(d))
        |> masked_fill(!causal[n m], -inf)
        |> softmax(over=m)
        |> einsum(v: b h ... n m, b h m e -> b h ... n e)

## The keys and values of `b` texts of up to `room` tokens. What has not been written is never read.
struct Cache(layers, b, h, room, d):
    keys: [layers b h room d]
    values: [layers b h room d]

## Stores the keys and values of `n` new tokens after the `start` that the cache has, and attends to all of them.
fn cached_attention[T: float](
    q: T[b h ... n d], k: T[b h n d], v: T[b h n d], mut cache: T Cache(layers, b, h, room, d), layer: size, start: size
) -> T[b h ... n d]:
    cache.keys[layer, :, :, start : start + n] = k
    cache.values[layer, :, :, start : start + n] = v
    return causal_attention(q, cache.keys[layer, :, :, : start + n], cache.values[layer, :, :, : start + n])

## How far each pair of a head's channels is turned at each of `n` positions.
struct Rotations(n, half):
    cosine: [n half]
    sine: [n half]

## The rotary positions from `start` on, for heads of `2 * half` channels. One call serves every layer.
fn rotations(start: size, n: size, half: size, theta = 10_000.0) -> Rotations(n, half):
    angles = (arange(n) + start)[:, None] * (1 / theta ** (arange(half) / half))[None, :]
    return Rotations(cos(angles), sin(angles))

## Pairs each channel of the first half with its like in the second, as Llama's checkpoints in `transformers` expect.
fn rotate[T: float](x: T[... n 2*half], by: Rotations(n, half)) -> T[... n 2*half]:
    low, high = split(x, ... n (2 half) -> ... n half)
    cosine, sine = by.cosine to T, by.sine to T
    return concat(low * cosine - high * sine, high * cosine + low * sine, over=half)

# Recurrent layers, with `i` inputs and `u` units. A sequence has its batch first.

struct LSTMCell(i, u):
    weight_ih: [4*u i]
    weight_hh: [4*u u]
    bias_ih: [4*u] = 0
    bias_hh: [4*u] = 0

struct GRUCell(i, u):
    weight_ih: [3*u i]
    weight_hh: [3*u u]
    bias_ih: [3*u] = 0
    bias_hh: [3*u] = 0

## One layer, in one direction.
struct LSTM(i, u):
    weight_ih_l0: [4*u i]
    weight_hh_l0: [4*u u]
    bias_ih_l0: [4*u] = 0
    bias_hh_l0: [4*u] = 0

## One layer, in one direction.
struct GRU(i, u):
    weight_ih_l0: [3*u i]
    weight_hh_l0: [3*u u]
    bias_ih_l0: [3*u] = 0
    bias_hh_l0: [3*u] = 0

fn _lstm_gates[T: float](gates: T[b 4*u], c: T[b u]) -> (T[b u], T[b u]):
    take, keep, candidate, show = split(gates, b (4 u) -> b u)
    c = sigmoid(keep) * c + sigmoid(take) * tanh(candidate)
    return sigmoid(show) * tanh(c), c

fn _gru_gates[T: float](from_input: T[b 3*u], from_state: T[b 3*u], h: T[b u]) -> T[b u]:
    reset, keep, fresh = split(from_input, b (3 u) -> b u)
    state_reset, state_keep, recalled = split(from_state, b (3 u) -> b u)
    candidate = tanh(fresh + sigmoid(reset + state_reset) * recalled)
    return candidate + sigmoid(keep + state_keep) * (h - candidate)

## Returns the new `h` and `c`.
fn lstm_cell[T: float](x: T[b i], h: T[b u], c: T[b u], p: T LSTMCell(i, u)) -> (T[b u], T[b u]):
    return _lstm_gates(linear(x, Linear(p.weight_ih, p.bias_ih)) + linear(h, Linear(p.weight_hh, p.bias_hh)), c)

fn gru_cell[T: float](x: T[b i], h: T[b u], p: T GRUCell(i, u)) -> T[b u]:
    return _gru_gates(linear(x, Linear(p.weight_ih, p.bias_ih)), linear(h, Linear(p.weight_hh, p.bias_hh)), h)

## Returns `h` after every step, and then the last `h` and `c`.
fn lstm[T: float](x: T[b n i], h: T[b u], c: T[b u], p: T LSTM(i, u)) -> (T[b n u], T[b u], T[b u]):
    from_input, states = linear(x, Linear(p.weight_ih_l0, p.bias_ih_l0)), zeros(T[b n u])
    for t in n:
        h, c = _lstm_gates(from_input[:, t] + linear(h, Linear(p.weight_hh_l0, p.bias_hh_l0)), c)
        states[:, t] = h
    return states, h, c

## Returns `h` after every step, and then the last `h`.
fn gru[T: float](x: T[b n i], h: T[b u], p: T GRU(i, u)) -> (T[b n u], T[b u]):
    from_input, states = linear(x, Linear(p.weight_ih_l0, p.bias_ih_l0)), zeros(T[b n u])
    for t in n:
        h = _gru_gates(from_input[:, t], linear(h, Linear(p.weight_hh_l0, p.bias_hh_l0)), h)
        states[:, t] = h
    return states, h
