# The workloads that are meant for tensor cores.

fn mlp(x: bf16[m d], up: bf16[d h], down: bf16[h d]) -> bf16[m d]:
    return x + gelu(layer_norm(x, over=d) @ up) @ down

fn attend(q: bf16[b H n 64], k: bf16[b H n 64], v: bf16[b H n 64]) -> bf16[b H n 64]:
    scores = einsum(q, k: b H n d, b H m d -> b H n m) |> scale(0.125) |> masked_fill(!causal[n m], -inf)
    return softmax(scores, over=m) @ v
