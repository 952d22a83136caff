# The source of `model.ssx`, which stands for every file of format 3. Once that is released, it must never be built
# again. It was made in this folder, on x86-64 Linux, by:
#
#     ssc model.ss --grad --arch x86-64 --arch sm_80

struct Shift(n):
    gain: [n]
    bias: [n] = 0

## It takes a hidden seed, and has an optional field.
fn noisy(x: [n], p: Shift(n)) -> [n] = dropout(x * p.gain + p.bias, 0.5)
