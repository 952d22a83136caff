# The source of `model.ssx`, which stands for every file of format 2 and ABI 2. Once those are released, it must never
# be built again. It was made in this folder, on x86-64 Linux, with the first candidate kept as a tuning of `repeated`
# for x86-64 at n=4, by:
#
#     ssc model.ss --grad --arch x86-64 --arch sm_80

## On CUDA, its blocks meet in the exchange memory, and make the value check.
fn total(x: Unit[n]) -> [] = sum(x)

## Its loop polls for signals, and its tiles are a choice.
fn repeated(x: [n]) -> [n]:
    for t in 3:
        x = x * 2
    return x
