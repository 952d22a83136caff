# The layers of `std.nn` that hold most of a model's weights, with each weight in 4 bits and a scale for each group
# of 32 along a row. `shapescript.quantize` makes their structs. The scales and the biases have the dtype `W`.

struct Linear(i, o):
    weight: u8[o g=(i // 32) 16]
    scale: [o g=(i // 32)]
    bias: [o] = 0

## A `Linear` that never has a bias.
struct Projection(i, o):
    weight: u8[o g=(i // 32) 16]
    scale: [o g=(i // 32)]

struct Embedding(n, d):
    weight: u8[n g=(d // 32) 16]
    scale: [n g=(d // 32)]

## The low halves of a group's bytes hold its first 16 weights, and the high halves the rest. Each is stored plus 8.
fn widen[T: float](weight: u8[... g 16], scale: T[... g]) -> T[... 32*g]:
    codes = (repeat(weight, ... g j -> ... g h j, h=2) >> rearrange((4 * arange(2)) to u8, h -> h)) & 15
    return rearrange(((codes to T) - 8) * scale, ... g h j -> ... (g h j))

fn product[T: float, W: float](x: T[... i], weight: u8[o g 16], scale: W[o g]) -> T[... o]:
    return einsum(x as [... 32*g], widen(weight, scale to T): ... k, o k -> ... o)

fn linear[T: float, W: float](x: T[... i], p: W Linear(i, o)) -> T[... o]:
    return product(x, p.weight, p.scale) + (p.bias to T)

fn project[T: float, W: float](x: T[... i], p: W Projection(i, o)) -> T[... o] = product(x, p.weight, p.scale)

fn embed[W: float](ids: Index(n)[...], p: W Embedding(n, 32*g)) -> W[... 32*g]:
    return widen(p.weight[ids], p.scale[ids])

## The score of each row of the table, for a model whose last layer is tied to its embedding.
fn unembed[T: float, W: float](x: T[... d], p: W Embedding(n, d)) -> T[... n] = product(x, p.weight, p.scale)
