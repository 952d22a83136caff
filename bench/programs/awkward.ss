# Programs of other kinds, which the benchmarks run at sizes that suit no vector width.

## `torch.nn.Linear`, whose weight is transposed, then an activation.
fn linear(x: [m k], weight: [n k], bias: [n]) -> [m n] = gelu(einsum(x, weight: m k, n k -> m n) + bias)

## A gated feed-forward layer, as a decoder runs it on one token.
fn gated(x: [m d], gate: [h d], up: [h d], down: [h d]) -> [m d]:
    normed = rms_norm(x, over=d)
    opened = silu(einsum(normed, gate: m d, h d -> m h)) * einsum(normed, up: m d, h d -> m h)
    return x + opened @ down

fn batched(a: [b m k], c: [b k n]) -> [b m n] = a @ c

## Gives every column a mean of 0 and a variance of 1.
fn standardise(x: [n d]) -> [n d] = layer_norm(x, over=n)

fn loss(scores: [n c], labels: i64[n]) -> [] = mean(cross_entropy(scores, labels, over=c))

## Each point's nearest centre.
fn nearest(points: [n d], centres: [k d]) -> i64[n]:
    return argmin(sum(square(centres), over=d) - 2 * einsum(points, centres: n d, k d -> n k), over=k)

## One step of heat flow on a grid's interior.
fn diffuse(u: [(h + 2) (w + 2)]) -> [h w]:
    around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    return u[1:-1, 1:-1] * 0.2 + around * 0.2

## A 3 × 3 filter for each channel.
fn depthwise(x: [c (h + 2) (w + 2)], filters: [c 3 3]) -> [c h w]:
    return [sum(x[k, i : i + 3, j : j + 3] * filters[k]) for k in c, i in h, j in w]

fn pool(x: [b c 2*h 2*w]) -> [b c h w] = reduce(x, b c (h 2) (w 2) -> b c h w, max)

fn symmetrise(a: [n m], c: [m n]) -> [n m] = (a + rearrange(c, m n -> n m)) / 2

fn chances(scores: [n c]) -> [n c] = softmax(scores, over=c)

fn running_total(x: [n m]) -> [n m] = cumsum(x, over=m)

fn narrow_linear(x: bf16[m k], weight: bf16[n k]) -> bf16[m n] = einsum(x, weight: m k, n k -> m n)
