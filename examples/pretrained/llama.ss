# A Llama-style decoder, at the sizes of SmolLM2-135M. The fields are named as the keys of its checkpoint are.
from std.nn import Cache, RMSNorm, Rotations, cached_attention, causal_attention, rmsnorm, rotate, rotations
# For quantised weights, import these from `std.q8` or `std.q4`.
from std.nn import Embedding, Projection, embed, project, unembed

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

struct Attention:
    q_proj: Projection(Width, Heads*Group*Head)
    k_proj: Projection(Width, Heads*Head)
    v_proj: Projection(Width, Heads*Head)
    o_proj: Projection(Heads*Group*Head, Width)

struct Mlp:
    gate_proj: Projection(Width, Hidden)
    up_proj: Projection(Width, Hidden)
    down_proj: Projection(Hidden, Width)

struct Block:
    input_layernorm: RMSNorm(Width)
    self_attn: Attention
    post_attention_layernorm: RMSNorm(Width)
    mlp: Mlp

struct Decoder:
    embed_tokens: Embedding(Vocabulary, Width)
    layers: Block[Layers]
    norm: RMSNorm(Width)

struct Model:
    model: Stored Decoder

dim Queries = [b Heads Group n Head]
dim Keys = [b Heads n Head]

fn prepare(x: [b n Width], turns: Rotations(n, Half), block: Stored Block) -> (Queries, Keys, Keys):
    x = rmsnorm(x, block.input_layernorm)
    q = project(x, block.self_attn.q_proj) |> rearrange(b n (Heads Group Head) -> b Heads Group n Head)
    k = project(x, block.self_attn.k_proj) |> rearrange(b n (Heads Head) -> b Heads n Head)
    v = project(x, block.self_attn.v_proj) |> rearrange(b n (Heads Head) -> b Heads n Head)
    return rotate(q, turns), rotate(k, turns), v

## The rest of a block, once the heads have attended.
fn mix(heads: Queries, x: [b n Width], block: Stored Block) -> [b n Width]:
    x += rearrange(heads, b Heads Group n Head -> b n (Heads Group Head)) |> project(block.self_attn.o_proj)
    y, mlp = rmsnorm(x, block.post_attention_layernorm), block.mlp
    return x + project(silu(project(y, mlp.gate_proj)) * project(y, mlp.up_proj), mlp.down_proj)

## The scores of the token that follows each position.
fn logits(ids: Index(Vocabulary)[b n], p: Model) -> [b n Vocabulary]:
    x, turns = embed(ids, p.model.embed_tokens) to f32, rotations(0, n, Half, THETA)
    for block in p.model.layers:
        q, k, v = prepare(x, turns, block)
        x = causal_attention(q, k, v) |> mix(x, block)
    return rmsnorm(x, p.model.norm) |> unembed(p.model.embed_tokens)

## Adds `ids` to the `start` tokens that the cache has seen, and gives the scores of the next one.
fn advance(
    ids: Index(Vocabulary)[b n], start: size, p: Model, mut cache: Cache(Layers, b, Heads, room, Head)
) -> [b Vocabulary]:
    x, turns = embed(ids, p.model.embed_tokens) to f32, rotations(start, n, Half, THETA)
    for i in Layers:
        q, k, v = prepare(x, turns, p.model.layers[i])
        x = cached_attention(q, k, v, cache, i, start) |> mix(x, p.model.layers[i])
    return rmsnorm(x[:, -1], p.model.norm) |> unembed(p.model.embed_tokens)
