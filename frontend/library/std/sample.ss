# Choosing a token from its logits, along the last axis. A filter sets the logits that it rules out to `-inf`.

## Keeps the `k` greatest logits, and any that equal the least of those.
fn top_k[T: float](logits: T[... v], k: size) -> T[... v]:
    kept = min(k, v)
    return masked_fill(logits, logits < topk(logits, kept, over=v)[0][..., kept - 1], -inf)

## Keeps the fewest greatest logits whose probabilities sum to at least `p`, and any that equal the least of those.
fn top_p[T: float](logits: T[... v], p: float) -> T[... v]:
    ranked = sort(logits, over=v, descending=true)[0]
    chances = softmax(ranked to f32, over=v)
    is_needed = cumsum(chances, over=v) - chances < p | arange(v) == 0
    return masked_fill(logits, logits < min(where(is_needed, ranked, inf), over=v), -inf)

## Draws a token. A `temperature` of 0 takes the likeliest, a `k` of 0 keeps all, and so does a `p` of 1.
fn sample[T: float](logits: T[... v], temperature = 1.0, k: size = 0, p = 1.0) -> Index(v)[...]:
    if temperature == 0:
        return argmax(logits, over=v)
    scaled = (logits to f32) / temperature
    if k > 0:
        scaled = top_k(scaled, k)
    if p < 1:
        scaled = top_p(scaled, p)
    return categorical(scaled, over=v)
