devices cpu
dim Width = 3

extern fn negated(k: int) -> int = "operator.neg"

## One layer. This comment must stay one: */ #error ??/
struct Layer:
    gain: [Width]
    is_on: bool
    shift: float

struct Net(depth):
    layers: Layer[depth]
    steps: i64[]

struct Summary:
    total: []
    rows: int

## Scales each row by every layer's gain.
fn scaled(x: [... Width], net: Net(k)) -> [... Width]:
    for layer in net.layers:
        if layer.is_on:
            x = x * layer.gain + layer.shift
    return x

fn summary(x: Unit[n], twice: bool) -> (Summary, [?k]) = Summary(sum(x) * (1 + twice), n), x[x > 0]
fn pick[T: float](table: T[n m], bias: T[m], ids: i64[k]) -> T[k m] = softmax(table * 2, over=n)[ids] + bias
fn padded(flat: [a*b], rows: [a b], more: size) -> [] = sum(cumsum(ones([more]))) + sum(flat) + sum(rows)

fn last_error(mut class: [n], new: [n], context: float):
    class = class + new * context

fn noisy(x: [n]):
    print("x", x)
