# Small functions that take each path through the runtime.

extern fn sine(x: [n]) -> [n] = "torch.sin"

fn pick(table: [n d], ids: i64[k]) -> [k d] = tanh(table[ids])

fn claim(x: [n]) -> [n] = x as Unit[n]

fn positive(x: [n]) -> [?k] = x[x > 0]

fn outside(x: [n]) -> [n] = sine(x + 1) * 2

fn ordered(x: [n]) -> [n] = cumsum(sort(x)[0])

fn total(x: [n]) -> [] = sum(x)
