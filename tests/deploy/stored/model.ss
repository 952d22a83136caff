# `make.py` stored this file's functions, structs and weights. Their digests cover this text, so it must not change.

devices cpu
dtype Wide = f64

struct Layer:
    gain: [2]

struct Net:
    layers: Layer[2]
    steps: i64[]

struct Summary:
    total: []
    rows: int

extern fn negated(k: int) -> int = "operator.neg"

fn scaled(x: [... 2], net: Net) -> [... 2] = x * net.layers[1].gain

fn doubled[T: float](x: T[n]) -> T[n] = x + x

fn summary(x: Unit[n]) -> Summary = Summary(sum(x), negated(n))

fn counted(x: [n], mut calls: i64[]) -> [n]:
    calls = calls + 1
    return x * 2
