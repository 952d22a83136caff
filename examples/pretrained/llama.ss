# A Llama-style decoder, at the sizes of SmolLM2-135M. The fields are named as the keys of its checkpoint are.
dim Vocabulary = 49152
dim Width = 576
dim Hidden = 1536
dim Layers = 30
## Key and value heads. Each serves a group of query heads.
dim Heads = 3
dim Group = 3
dim Half = Width / (2 * Heads * Group)
dim Head = 2 * Half
## The weights stay in this dtype. Kernels widen them as they read them, and compute in f32.
dtype Stored = bf16
const THETA = 100_000.0

struct Norm:
    weight: Stored[Width]

struct Linear(i, o):
    weight: Stored[o i]

struct Attention:
    q_proj: Linear(Width, Heads*Group*Head)
    k_proj: Linear(Width, Heads*Head)
    v_proj: Linear(Width, Heads*Head)
    o_proj: Linear(Heads*Group*Head, Width)

struct Mlp:
    gate_proj: Linear(Width, Hidden)
    up_proj: Linear(Width, Hidden)
    down_proj: Linear(Hidden, Width)

struct Block:
    input_layernorm: Norm
    self_attn: Attention
    post_attention_layernorm: Norm
    mlp: Mlp

struct Decoder:
    embed_tokens: Linear(Width, Vocabulary)
    layers: Block[Layers]
    norm: Norm

struct Model:
    model: Decoder

## The keys and values of `b` texts of up to `room` tokens.
struct Cache(b, room):
    keys: [Layers b Heads room Head]
    values: [Layers b Heads room Head]

dim Queries = [b Heads Group n Head]
dim Keys = [b Heads n Head]

fn norm(x: [... Width], p: Norm) -> [... Width] = rms_norm(x, over=Width) * (p.weight to f32)

fn linear(x: [... i], p: Linear(i, o)) -> [... o] = einsum(x, p.weight to f32: ... i, o i -> ... o)

## How far each pair of a head's channels is turned, at `n` positions from `start` on.
fn turns(start: size, n: size) -> ([n Half], [n Half]):
    angles = (arange(n) + start)[:, None] * (1 / THETA ** (arange(Half) / Half))[None, :]
    return cos(angles), sin(angles)

fn rotate(x: [... n Head], cosine: [n Half], sine: [n Half]) -> [... n Head]:
    low, high = split(x, ... n (2 Half) -> ... n Half)
    return concat(low * cosine - high * sine, high * cosine + low * sine, over=Half)

fn project(x: [b n Width], cosine: [n Half], sine: [n Half], block: Block) -> (Queries, Keys, Keys):
    x = norm(x, block.input_layernorm)
    q = linear(x, block.self_attn.q_proj) |> rearrange(b n (Heads Group Head) -> b Heads Group n Head)
    k = linear(x, block.self_attn.k_proj) |> rearrange(b n (Heads Head) -> b Heads n Head)
    v = linear(x, block.self_attn.v_proj) |> rearrange(b n (Heads Head) -> b Heads n Head)
    return rotate(q, cosine, sine), rotate(k, cosine, sine), v

fn mlp(x: [... Width], p: Mlp) -> [... Width]:
    return silu(linear(x, p.gate_proj)) * linear(x, p.up_proj) |> linear(p.down_proj)

## The rest of a block, once the queries, keys and values are known. The queries are the last `n` of `m` positions.
fn mix(x: [b n Width], q: Queries, k: [b Heads m Head], v: [b Heads m Head], block: Block) -> [b n Width]:
    x = einsum(q, k: b Heads Group n Head, b Heads m Head -> b Heads Group n m)
        |> scale(1 / sqrt(Head))
        |> masked_fill(!causal[n m], -inf)
        |> softmax(over=m)
        |> einsum(v: b Heads Group n m, b Heads m Head -> b n (Heads Group Head))
        |> linear(block.self_attn.o_proj)
        |> add(x)
    return x + mlp(norm(x, block.post_attention_layernorm), block.mlp)

## The scores of the token that follows each position.
fn logits(ids: Index(Vocabulary)[b n], p: Model) -> [b n Vocabulary]:
    x = p.model.embed_tokens.weight[ids] to f32
    cosine, sine = turns(0, n)
    for block in p.model.layers:
        q, k, v = project(x, cosine, sine, block)
        x = mix(x, q, k, v, block)
    return norm(x, p.model.norm) |> linear(p.model.embed_tokens)

## Adds `ids` to the `start` tokens that the cache has seen, and gives the scores of the next one.
fn advance(ids: Index(Vocabulary)[b n], start: size, p: Model, mut cache: Cache(b, room)) -> [b Vocabulary]:
    x = p.model.embed_tokens.weight[ids] to f32
    cosine, sine = turns(start, n)
    for i in Layers:
        q, k, v = project(x, cosine, sine, p.model.layers[i])
        cache.keys[i, :, :, start : start + n] = k
        cache.values[i, :, :, start : start + n] = v
        x = mix(x, q, cache.keys[i, :, :, : start + n], cache.values[i, :, :, : start + n], p.model.layers[i])
    return norm(x[:, -1], p.model.norm) |> linear(p.model.embed_tokens)
