"""The textual form of the `ss` dialect, which `--emit ss` prints and which tests are written in.

MLIR prints a dialect that is defined in Python only in its generic form, where most of a line is bookkeeping.
This form says the same in one short line for each op:

    func @centre(%checks, n, d) {ss.slots = "1"} {  // "centre.ss":1:4
      %0 = ss.argument <0> {leaf = {"number": 0, "positions": [], "lengths": []}} : f32[n d]
      %1 = ss.reduce max %0 {axes = [1]} : f32[n 1]  // 1:36
      %2 = ss.map sub %0, %1 : f32[n d]  // 1:32
      return %2
    }

| Text | Meaning |
|---|---|
| `<n - 1>` | An `ss.size`. Operands that only repeat the shape of an op's result are left out. |
| `0`, `0.5`, `true` | An `arith.constant` of type `i64`, `f64` or `i1` |
| `k = ss.symbol %3` | A run-time size gets a name. |
| `scf.for t < <n> (%4 = %0 : f32[d])` | A loop with the counter `t`, which carries `%4` and starts it from `%0` |
| `f32[rows=n (d + 1)]<Unit>` | A tensor, with the name and size of each axis, and its domain |
| `// 1:36` | The source position of this op and of those after it. The file is named where it changes. |
"""
