# The Vision Transformer, at the sizes of ViT-B/16. The fields are named as the keys of its checkpoint are.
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

struct Norm:
    weight: [Width]
    bias: [Width]

struct Linear(i, o):
    weight: [o i]
    bias: [o]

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
    layernorm_before: Norm
    attention: Attention
    layernorm_after: Norm
    intermediate: Dense(Width, Hidden)
    output: Dense(Hidden, Width)

struct Filters:
    weight: [Width 3 Patch Patch]
    bias: [Width]

struct Patches:
    projection: Filters

struct Embeddings:
    cls_token: [1 1 Width]
    position_embeddings: [1 Tokens Width]
    patch_embeddings: Patches

struct Encoder:
    layer: Block[Layers]

struct Backbone:
    embeddings: Embeddings
    encoder: Encoder
    layernorm: Norm

struct Model:
    vit: Backbone
    classifier: Linear(Width, Classes)

dim Sequence = [b Tokens Width]

fn norm(x: [... Width], p: Norm) -> [... Width] = layer_norm(x, over=Width, eps=1e-12) * p.weight + p.bias

fn linear(x: [... i], p: Linear(i, o)) -> [... o] = einsum(x, p.weight: ... i, o i -> ... o) + p.bias

fn embed(images: [b 3 Side Side], p: Embeddings) -> Sequence:
    filters = p.patch_embeddings.projection
    patches = rearrange(images, b c (row y) (column x) -> b (row column) c y x, y=Patch, x=Patch)
        |> einsum(filters.weight: b n c y x, Width c y x -> b n Width)
        |> add(filters.bias)
    return concat(repeat(p.cls_token, 1 1 Width -> b 1 Width), patches, over=n) + p.position_embeddings

fn heads(x: Sequence, p: Linear(Width, Width)) -> [b Heads Tokens Head]:
    return linear(x, p) |> rearrange(b Tokens (Heads Head) -> b Heads Tokens Head)

fn attend(x: Sequence, p: Attention) -> Sequence:
    return einsum(heads(x, p.attention.query), heads(x, p.attention.key): b Heads n Head, b Heads m Head -> b Heads n m)
        |> scale(1 / sqrt(Head))
        |> softmax(over=m)
        |> einsum(heads(x, p.attention.value): b Heads n m, b Heads m Head -> b n (Heads Head))
        |> linear(p.output.dense)

## A score for each class. The images' values run from -1 to 1.
fn logits(images: [b 3 Side Side], p: Model) -> [b Classes]:
    x = embed(images, p.vit.embeddings)
    for block in p.vit.encoder.layer:
        x = x + attend(norm(x, block.layernorm_before), block.attention)
        hidden = norm(x, block.layernorm_after) |> linear(block.intermediate.dense) |> gelu
        x = x + linear(hidden, block.output.dense)
    return norm(x[:, 0], p.vit.layernorm) |> linear(p.classifier)
