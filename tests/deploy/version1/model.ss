# The source of `model.ssx`, which stands for every file of format 1 and ABI 1. Once those are released, it must never
# be built again. It was made in this folder, on x86-64 Linux, by:
#
#     ssc model.ss --grad --arch x86-64 --arch sm_80

dim Width = 2

struct Layer:
    gain: [Width]

extern fn negated(k: int) -> int = "operator.neg"

## Scales each row by the gain of one layer.
fn scaled(x: [n Width], layers: Layer[2], shift = 1.0) -> ([n Width], int):
    x as [?pairs*2 Width]
    return x * layers[1].gain + shift, n
