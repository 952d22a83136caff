# The layers of `std.nn` that hold most of a model's weights, with each weight in 8 bits and a scale for each row.
# `shapescript.quantize` makes their structs. The scales and the biases have the dtype `W`.

struct Linear(i, o):
    weight: i8[o i]
    scale: [o]
    bias: [o] = 0

## A `Linear` that never has a bias.
struct Projection(i, o):
    weight: i8[o i]
    scale: [o]

struct Embedding(n, d):
    weight: i8[n d]
    scale: [n]

fn product[T: float, W: float](x: T[... i], weight: i8[o i], scale: W[o]) -> T[... o]:
    return einsum(x, (weight to T) * (scale to T): ... i, o i -> ... o)

fn linear[T: float, W: float](x: T[... i], p: W Linear(i, o)) -> T[... o]:
    return product(x, p.weight, p.scale) + (p.bias to T)

fn project[T: float, W: float](x: T[... i], p: W Projection(i, o)) -> T[... o] = product(x, p.weight, p.scale)

fn embed[W: float](ids: Index(n)[...], p: W Embedding(n, d)) -> W[... d] = (p.weight[ids] to W) * p.scale[ids]

## The score of each row of the table, for a model whose last layer is tied to its embedding.
fn unembed[T: float, W: float](x: T[... d], p: W Embedding(n, d)) -> T[... n] = product(x, p.weight, p.scale)
