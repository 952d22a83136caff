# The Vision Transformer, at the sizes of ViT-B/16. The fields are named as the keys of its checkpoint are.
from std.nn import Conv2d, LayerNorm, Linear, attention, layernorm, linear

dim Side = 224
dim Patch = 16
dim Width = 768
dim Hidden = 3072
dim Heads = 12
dim Layers = 12
dim Classes = 1000
dim Head = Width / Heads
dim Grid = Side / Patch
## One for each patch, after one that stands for the whole image.
dim Tokens = 1 + Grid * Grid
const EPS = 1e-12

struct Dense(i, o):
    dense: Linear(i, o)

struct Projections:
    query: Linear(Width, Width)
    key: Linear(Width, Width)
    value: Linear(Width, Width)

struct Attention:
    attention: Projections
    output: Dense(Width, Width)

struct Block:
    layernorm_before: LayerNorm(Width)
    attention: Attention
    layernorm_after: LayerNorm(Width)
    intermediate: Dense(Width, Hidden)
    output: Dense(Hidden, Width)

struct Patches:
    projection: Conv2d(3, Width, Patch)

struct Embeddings:
    cls_token: [1 1 Width]
    position_embeddings: [1 Tokens Width]
    patch_embeddings: Patches

struct Encoder:
    layer: Block[Layers]

struct Backbone:
    embeddings: Embeddings
    encoder: Encoder
    layernorm: LayerNorm(Width)

struct Model:
    vit: Backbone
    classifier: Linear(Width, Classes)

dim Sequence = [b Tokens Width]

fn embed(images: [b 3 Side Side], p: Embeddings) -> Sequence:
    filters = p.patch_embeddings.projection
    patches = rearrange(images, b c (row y) (column x) -> b (row column) c y x, y=Patch, x=Patch)
        |> einsum(filters.weight: b n c y x, Width c y x -> b n Width)
        |> add(filters.bias)
    return concat(repeat(p.cls_token, 1 1 Width -> b 1 Width), patches, over=n) + p.position_embeddings

fn heads(x: Sequence, p: Linear(Width, Width)) -> [b Heads Tokens Head]:
    return linear(x, p) |> rearrange(b Tokens (Heads Head) -> b Heads Tokens Head)

fn attend(x: Sequence, p: Attention) -> Sequence:
    return attention(heads(x, p.attention.query), heads(x, p.attention.key), heads(x, p.attention.value))
        |> rearrange(b Heads Tokens Head -> b Tokens (Heads Head))
        |> linear(p.output.dense)

## A score for each class. The images' values run from -1 to 1.
fn logits(images: [b 3 Side Side], p: Model) -> [b Classes]:
    x = embed(images, p.vit.embeddings)
    for block in p.vit.encoder.layer:
        x = x + attend(layernorm(x, block.layernorm_before, EPS), block.attention)
        hidden = layernorm(x, block.layernorm_after, EPS) |> linear(block.intermediate.dense) |> gelu
        x = x + linear(hidden, block.output.dense)
    return layernorm(x[:, 0], p.vit.layernorm, EPS) |> linear(p.classifier)
