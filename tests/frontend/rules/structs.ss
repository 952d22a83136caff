dim D = 8
dim L = 2

struct Linear(i, o):
    weight: [i o]
    bias: [o]

struct Sequential:
    0: Linear(D, 4*D)
    2: Linear(4*D, D)

struct Model:
    layers: Sequential[L]
    rate: float

struct Shorter(n):
    rest: [(n - 4)]

struct Endless:
    next: Endless  # E0203

struct Fresh:
    kept: [?k]  # E0306

struct Twice:
    a: [D]
    a: [D]  # E0202

struct Unbound:
    a: [n]  # E0201
    c: [m]  # E0201

fn linear(x: [b i], p: Linear(i, o)) -> [b o] = x @ p.weight + p.bias

fn run(x: [b D], model: Model) -> [b D]:
    for layer in model.layers:
        x = x |> linear(layer.0) |> relu |> linear(layer.2)
    for t in L:
        x = x + model.layers[t].2.bias * model.rate
    return x

fn named_like_an_axis(x: [b D], layers: Linear(D, D)[L]) -> [b D]:
    for b in layers:
        x = linear(rearrange(x, b D -> b D), b)
    return x

fn any_length(x: [b D], layers: Linear(D, D)[n]) -> [b D] = linear(x, layers[n - 1])
fn build(w: [i o]) -> Linear(i, o) = Linear(weight=w, bias=zeros([o]))

fn change(p: Linear(i, o)) -> Linear(i, o):
    p.bias = p.bias * 2
    p.weight[0] = p.bias
    p.bias = p.weight  # E0401
    return p

fn wrong_sizes(x: [b D], model: Model) -> [b D] = linear(x, model.layers[0].2)  # E0401
fn wrong_struct(x: [b D], model: Model) -> [b D] = linear(x, model)  # E0302
fn too_few(p: Linear(D)) = p  # E0306
fn by_name(p: Linear(o=1, i=2)) = p  # E0306
fn too_short(p: Shorter(2)) = p  # E0402
fn two_lengths(p: Model[2 2]) = p  # E0306
fn missing_field(w: [i o]) -> Linear(i, o) = Linear(weight=w)  # E0301
fn sliced(model: Model) -> float = model.layers[1:]  # E0412

struct Optional(n):
    bias: [n] = 0
    count: i8[] = 300  # E0302
    rate: Unit[] = 1  # E0306
    inner: Linear(n, n) = 0  # E0306

struct Bias(n):
    bias: [n] = 0

struct Fixed:
    weight: f16[D]

fn unreadable(p: Bias(n)) -> [n] = p.bias  # E0413
fn unreadable_dtype[T](p: T Fixed) -> int = 1  # E0306
fn not_a_dtype(p: Unit Linear(D, D)) -> int = 1  # E0306
fn narrow(x: [b D], p: bf16 Linear(D, D)) -> [b D] = linear(x, p)  # E0303
fn made_narrow(w: bf16[i o]) -> bf16 Linear(i, o) = Linear(w, zeros(bf16[o]))
fn returned(layers: Linear(D, D)[n]) -> Linear(D, D)[n] = layers  # E0417
fn unlike(p: Linear(D, D), q: Linear(D, 2)) -> Linear(D, D)[2] = [p, q]  # E0401
fn of_tensors(x: [n]) -> [2 n] = [x, x]  # E0104
fn too_long(p: Linear(D, D)) -> Linear(D, D)[2] = [p for _ in 5000]  # E0105

fn open_lists(layers: Linear(D, D)[n], on: bool) -> int:
    a = [layers[i] for i in n]  # E0417
    b = layers
    b[0] = layers[1]  # E0417
    if on:
        c = layers
    else:
        c = layers
    d = c  # E0417
    return 1
