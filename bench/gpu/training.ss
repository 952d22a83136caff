# The workloads that are timed with their backward pass.

fn lookup(table: [v d], ids: i64[k]) -> [k d] = table[ids]

fn attend(q: bf16[b H n 64], k: bf16[b H n 64], v: bf16[b H n 64]) -> bf16[b H n 64]:
    scores = einsum(q, k: b H n d, b H m d -> b H n m) |> scale(0.125) |> masked_fill(!causal[n m], -inf)
    return softmax(scores, over=m) @ v
