# A small GPT over bytes. One call of `step` finds the loss and its gradient, and updates the weights with AdamW.
from std.nn import Embedding, LayerNorm, Linear, embed, layernorm, linear, unembed
from std.optim import adamw, zeros_like
from std.sample import sample

dim Symbols = 256
dim Context = 64
dim Width = 64
dim Heads = 4
dim Layers = 2
dim Head = Width / Heads

struct Block:
    before: LayerNorm(Width)
    project: Linear(Width, 3*Width)
    mix: Linear(Width, Width)
    between: LayerNorm(Width)
    widen: Linear(Width, 4*Width)
    narrow: Linear(4*Width, Width)

struct Model:
    symbols: Embedding(Symbols, Width)
    places: Embedding(Context, Width)
    blocks: Block[Layers]
    last: LayerNorm(Width)

struct Moments:
    mean: Model
    spread: Model

fn attend(x: [b n Width], p: Block, drop: float) -> [b n Width]:
    q, k, v = linear(x, p.project) |> split(b n (3 Heads Head) -> b Heads n Head)
    return einsum(q, k: b Heads n Head, b Heads m Head -> b Heads n m)
        |> scale(1 / sqrt(Head))
        |> masked_fill(!causal[n m], -inf)
        |> softmax(over=m)
        |> dropout(drop)
        |> einsum(v: b Heads n m, b Heads m Head -> b n (Heads Head))
        |> linear(p.mix)

fn logits(p: Model, ids: Index(Symbols)[b n], drop: float) -> [b n Symbols]:
    x = dropout(embed(ids, p.symbols) + (p.places.weight[:n] as [n Width]), drop)
    for block in p.blocks:
        x += layernorm(x, block.before) |> attend(block, drop) |> dropout(drop)
        x += layernorm(x, block.between) |> linear(block.widen) |> gelu |> linear(block.narrow) |> dropout(drop)
    return layernorm(x, p.last) |> unembed(p.symbols)

fn loss(p: Model, text: Index(Symbols)[b (n + 1)], drop: float) -> []:
    return mean(cross_entropy(logits(p, text[:, :n], drop), text[:, 1:], over=Symbols))

fn start(p: Model) -> Moments = Moments(each(zeros_like, p), each(zeros_like, p))

## Trains on one batch, and returns its loss. `count` is the number of this step, from 1.
fn step(mut p: Model, mut state: Moments, text: Index(Symbols)[b (n + 1)], count: int, lr = 3e-3, drop = 0.1) -> []:
    value, gradients = value_and_grad(loss)(p, text, drop)
    each(adamw, p, gradients, state.mean, state.spread, count, lr=lr)
    return value

## Draws the byte that follows each text.
fn next(p: Model, ids: Index(Symbols)[b n], temperature: float) -> Index(Symbols)[b]:
    return sample(logits(p, ids, 0.0)[:, -1], temperature)
