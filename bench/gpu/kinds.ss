# Kinds of kernel that must fill a GPU, though they have few rows or none.

fn running_total(x: [n]) -> [n] = cumsum(x)

fn half_total(x: bf16[n]) -> bf16[n] = cumsum(x)

fn ordered(x: [b n]) -> [b n] = sort(x, over=n)[0]

fn best(x: [b n]) -> [b 50] = topk(x, 50, over=n)[0]

fn chances(x: [b n]) -> [b n] = softmax(x, over=n)

fn winner(x: [b n]) -> i64[b] = argmax(x, over=n)

fn rotated(x: [n]) -> [n] = [x[(i + 1) % n] for i in n]

fn checked(x: [n]) -> [n] = sqrt(x as Unit[n])

fn picked(x: [v], ids: i64[n]) -> [n] = [x[ids[i]] for i in n]

fn smoothed(x: [t d]) -> [t d]:
    y = zeros([t d])
    level = zeros([d])
    for i in t:
        level = level * 0.9 + x[i]
        y[i] = level
    return y

fn half_product(a: bf16[m k], b: bf16[k n]) -> bf16[m n] = a @ b

fn half_products(a: bf16[h m k], b: bf16[h k n]) -> bf16[h m n] = a @ b

fn double_product(a: f64[m k], b: f64[k n]) -> f64[m n] = a @ b

fn recalled(q: bf16[b h n 128], k: bf16[b h m 128], v: bf16[b h m 128]) -> bf16[b h n 128]:
    return softmax(einsum(q, k: b h n d, b h m d -> b h n m) * 128 ** -0.5, over=m) @ v

fn convolved(x: [b 64 h w], weight: [128 64 3 3]) -> [b 128 h w] = conv(x, weight, over=(h, w), padding=1) |> relu

fn quantised(x: [m k], weight: i8[n k], scale: [n]) -> [m n] = einsum(x, (weight to f32) * scale: m k, n k -> m n)
