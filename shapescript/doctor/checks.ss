# What `shapescript doctor` runs on each device: a function for each kind of kernel.

fn norm(x: [m d], gain: [d]) -> [m d] = x + gelu(layer_norm(x, over=d) * gain)

fn product(a: [m k], b: [k n]) -> [m n] = a @ b

fn half_product(a: bf16[m k], b: bf16[k n]) -> bf16[m n] = a @ b

fn double_product(a: f64[m k], b: f64[k n]) -> f64[m n] = a @ b

fn attention(q: bf16[h n 64], k: bf16[h m 64], v: bf16[h m 64]) -> bf16[h n 64]:
    scores = einsum(q, k: h n d, h m d -> h n m) |> scale(0.125) |> masked_fill(!causal[n m], -inf)
    return softmax(scores, over=m) @ v

fn chances(x: [m n]) -> [m n] = softmax(x, over=n)

fn ranked(x: [n]) -> [n] = cumsum(sort(x)[0])

fn positive(x: [n]) -> [?k] = x[x > 0]

fn pick(table: [v d], ids: Index(v)[k]) -> [k d] = tanh(table[ids])
