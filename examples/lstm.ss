# A two-layer LSTM that learns a text, and continues a prompt word by word inside one call. `lstm.py` runs it.

from std.nn import LSTMCell, lstm_cell

dim Words = 5000
dim Embedded = 64
dim Units = 128

struct Model:
    table: [Words Embedded]
    first: LSTMCell(Embedded, Units)
    second: LSTMCell(Units, Units)
    head: [Units Words]

## Each prompt, followed by its `more` likeliest next words.
fn generate(prompt: Index(Words)[b (n + 1)], model: Model, more: size) -> i64[b (n + 1 + more)]:
    text = pad(prompt, 0, more, over=n + 1)
    h1, c1, h2, c2 = zeros([b Units]), zeros([b Units]), zeros([b Units]), zeros([b Units])
    for t in n + more:
        h1, c1 = lstm_cell(model.table[text[:, t]], h1, c1, model.first)
        h2, c2 = lstm_cell(h1, h2, c2, model.second)
        if t >= n:
            text[:, t + 1] = argmax(h2 @ model.head, over=Words)
    return text

## How badly the model foretells each word of `text` from those before it: the mean cross-entropy.
fn loss(text: Index(Words)[b (n + 1)], model: Model) -> []:
    h1, c1, h2, c2 = zeros([b Units]), zeros([b Units]), zeros([b Units]), zeros([b Units])
    embedded, states = model.table[text], zeros([b n Units])
    for t in n:
        h1, c1 = lstm_cell(embedded[:, t], h1, c1, model.first)
        h2, c2 = lstm_cell(h1, h2, c2, model.second)
        states[:, t] = h2
    return mean(cross_entropy(states @ model.head, text[:, 1:], over=Words))
