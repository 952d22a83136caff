# GPT-2. The fields are named as the keys of the published checkpoint are.
from std.nn import Cache, Embedding, LayerNorm, cached_attention, causal_attention, layernorm, unembed

dim Vocabulary = 50257
dim Context = 1024
dim Width = 768
dim Heads = 12
dim Layers = 12
dim Head = Width / Heads

## The checkpoint holds the transposes of PyTorch's weights.
struct Linear(i, o):
    weight: [i o]
    bias: [o]

struct Attention:
    c_attn: Linear(Width, 3*Width)
    c_proj: Linear(Width, Width)

struct Mlp:
    c_fc: Linear(Width, 4*Width)
    c_proj: Linear(4*Width, Width)

struct Block:
    ln_1: LayerNorm(Width)
    attn: Attention
    ln_2: LayerNorm(Width)
    mlp: Mlp

struct Model:
    wte: Embedding(Vocabulary, Width)
    wpe: Embedding(Context, Width)
    h: Block[Layers]
    ln_f: LayerNorm(Width)

dim PerHead = [b Heads n Head]

fn linear(x: [... i], p: Linear(i, o)) -> [... o] = x @ p.weight + p.bias

fn embed(ids: Index(Vocabulary)[b n], start: size, model: Model) -> [b n Width]:
    return model.wte.weight[ids] + (model.wpe.weight[start : start + n] as [n Width])

fn project(x: [b n Width], block: Block) -> (PerHead, PerHead, PerHead):
    return layernorm(x, block.ln_1) |> linear(block.attn.c_attn) |> split(b n (3 Heads Head) -> b Heads n Head)

## The rest of a block, once the heads have attended.
fn mix(heads: PerHead, x: [b n Width], block: Block) -> [b n Width]:
    x += rearrange(heads, b Heads n Head -> b n (Heads Head)) |> linear(block.attn.c_proj)
    return x + (layernorm(x, block.ln_2) |> linear(block.mlp.c_fc) |> gelu_tanh |> linear(block.mlp.c_proj))

## The scores of the token that follows each position.
fn logits(ids: Index(Vocabulary)[b n], model: Model) -> [b n Vocabulary]:
    x = embed(ids, 0, model)
    for block in model.h:
        q, k, v = project(x, block)
        x = causal_attention(q, k, v) |> mix(x, block)
    return layernorm(x, model.ln_f) |> unembed(model.wte)

## Adds `ids` to the `start` tokens that the cache has seen, and gives the scores of the next one.
fn advance(
    ids: Index(Vocabulary)[b n], start: size, model: Model, mut cache: Cache(Layers, b, Heads, room, Head)
) -> [b Vocabulary]:
    x = embed(ids, start, model)
    for i in Layers:
        q, k, v = project(x, model.h[i])
        x = cached_attention(q, k, v, cache, i, start) |> mix(x, model.h[i])
    return layernorm(x[:, -1], model.ln_f) |> unembed(model.wte)
