# GPT-2. The fields are named as the keys of the published checkpoint are.
dim Vocabulary = 50257
dim Context = 1024
dim Width = 768
dim Heads = 12
dim Layers = 12
dim Head = Width / Heads

struct Table(rows):
    weight: [rows Width]

struct Norm:
    weight: [Width]
    bias: [Width]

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
    ln_1: Norm
    attn: Attention
    ln_2: Norm
    mlp: Mlp

struct Model:
    wte: Table(Vocabulary)
    wpe: Table(Context)
    h: Block[Layers]
    ln_f: Norm

## The keys and values of `b` texts of up to `room` tokens.
struct Cache(b, room):
    keys: [Layers b Heads room Head]
    values: [Layers b Heads room Head]

fn norm(x: [... Width], p: Norm) -> [... Width] = layer_norm(x, over=Width) * p.weight + p.bias

fn linear(x: [... i], p: Linear(i, o)) -> [... o] = x @ p.weight + p.bias

fn embed(ids: Index(Vocabulary)[b n], start: size, model: Model) -> [b n Width]:
    return model.wte.weight[ids] + (model.wpe.weight[start : start + n] as [n Width])

fn project(x: [b n Width], block: Block) -> ([b Heads n Head], [b Heads n Head], [b Heads n Head]):
    return norm(x, block.ln_1) |> linear(block.attn.c_attn) |> split(b n (3 Heads Head) -> b Heads n Head)

## The rest of a block, once the queries, keys and values are known. The queries are the last `n` of `m` positions.
fn mix(x: [b n Width], q: [b Heads n Head], k: [b Heads m Head], v: [b Heads m Head], block: Block) -> [b n Width]:
    x = einsum(q, k: b Heads n Head, b Heads m Head -> b Heads n m)
        |> scale(1 / sqrt(Head))
        |> masked_fill(!causal[n m], -inf)
        |> softmax(over=m)
        |> einsum(v: b Heads n m, b Heads m Head -> b n (Heads Head))
        |> linear(block.attn.c_proj)
        |> add(x)
    return x + (norm(x, block.ln_2) |> linear(block.mlp.c_fc) |> gelu_tanh |> linear(block.mlp.c_proj))

fn scores(x: [... Width], model: Model) -> [... Vocabulary]:
    return einsum(norm(x, model.ln_f), model.wte.weight: ... Width, Vocabulary Width -> ... Vocabulary)

## The scores of the token that follows each position.
fn logits(ids: Index(Vocabulary)[b n], model: Model) -> [b n Vocabulary]:
    x = embed(ids, 0, model)
    for block in model.h:
        q, k, v = project(x, block)
        x = mix(x, q, k, v, block)
    return scores(x, model)

## Adds `ids` to the `start` tokens that the cache has seen, and gives the scores of the next one.
fn advance(ids: Index(Vocabulary)[b n], start: size, model: Model, mut cache: Cache(b, room)) -> [b Vocabulary]:
    x = embed(ids, start, model)
    for i in Layers:
        q, k, v = project(x, model.h[i])
        cache.keys[i, :, :, start : start + n] = k
        cache.values[i, :, :, start : start + n] = v
        x = mix(x, q, cache.keys[i, :, :, : start + n], cache.values[i, :, :, : start + n], model.h[i])
    return scores(x[:, -1], model)
