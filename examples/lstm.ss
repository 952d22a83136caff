# A two-layer LSTM that learns a text, and continues a prompt word by word inside one call. `lstm.py` runs it.

dim Words = 5000
dim Embedded = 64
dim Units = 128

## The fields of `torch.nn.LSTMCell`.
struct Cell(inputs):
    weight_ih: [4*Units inputs]
    weight_hh: [4*Units Units]
    bias_ih: [4*Units]
    bias_hh: [4*Units]

struct Model:
    table: [Words Embedded]
    first: Cell(Embedded)
    second: Cell(Units)
    head: [Units Words]

fn step(x: [b inputs], h: [b Units], c: [b Units], p: Cell(inputs)) -> ([b Units], [b Units]):
    from_input = einsum(x, p.weight_ih: b inputs, gates inputs -> b gates) + p.bias_ih
    from_state = einsum(h, p.weight_hh: b Units, gates Units -> b gates) + p.bias_hh
    take, keep, candidate, show = from_input + from_state |> split(b (4 Units) -> b Units)
    c = sigmoid(keep) * c + sigmoid(take) * tanh(candidate)
    return sigmoid(show) * tanh(c), c

## Each prompt, followed by its `more` likeliest next words.
fn generate(prompt: Index(Words)[b (n + 1)], model: Model, more: size) -> i64[b (n + 1 + more)]:
    text = pad(prompt, 0, more, over=n + 1)
    h1, c1, h2, c2 = zeros([b Units]), zeros([b Units]), zeros([b Units]), zeros([b Units])
    for t in n + more:
        h1, c1 = step(model.table[text[:, t]], h1, c1, model.first)
        h2, c2 = step(h1, h2, c2, model.second)
        if t >= n:
            text[:, t + 1] = argmax(h2 @ model.head, over=Words)
    return text

## How badly the model foretells each word of `text` from those before it: the mean cross-entropy.
fn loss(text: Index(Words)[b (n + 1)], model: Model) -> []:
    h1, c1, h2, c2 = zeros([b Units]), zeros([b Units]), zeros([b Units]), zeros([b Units])
    embedded, states = model.table[text], zeros([b n Units])
    for t in n:
        h1, c1 = step(embedded[:, t], h1, c1, model.first)
        h2, c2 = step(h1, h2, c2, model.second)
        states[:, t] = h2
    return mean(cross_entropy(states @ model.head, text[:, 1:], over=Words))
