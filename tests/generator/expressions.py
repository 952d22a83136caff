"""The templates that make a new variable. Each gives an expression, or statements that begin with its name."""

from generator.programs import DIMS
from generator.writer import BOOL, FLOAT, INT, template
from shapescript.dialect.types import DTYPES

RELATIONS = ("<", "<=", "==", "!=", ">", ">=")


@template(6)
def arithmetic(p):
    x, y = p.pick(), p.one(p.pick(), p.pick(), 2, -3, 0.5, "s", "HALF", p.one(*p.numbers))
    return p.one(f"{x} + {y}", f"{y} - {x}", f"{x} * {y}", f"maximum({x}, {y})", f"minimum({y}, {x})")


@template(2)
def piping(p):
    x, y = p.pick(), p.one(p.pick(), 2, "s")
    stages = [f"{p.one('add', 'mul', 'scale')}({y})", f"sub({y}, _)", "neg", "stop_gradient", "scaled", "scaled(by=3)"]
    return f"{x} |> {p.one(*stages)} |> {p.one(*stages)}"


@template(2)
def claiming(p):
    x = p.pick(exact=True)
    shape = " ".join(f"{p.new}_{i}=({size})" for i, size in enumerate(x.type.shape))
    return p.one(
        f"{x} as {p.one('Small', 'Small', 'Finite', 'Signed', 'NonNeg')}",
        f"abs({x}) as NonNeg",
        f"{x} as Index({p.size()})",
        f"{x} as [{shape}]",
        f"{p.new}: {x.type.dtype}[{shape}] = {x}",
        f"{x} as [?{p.new}_0*{p.one(1, 2)}]",
        p.rounded(f"{x} to Unit"),
    )


@template(1)
def constants(p):
    x = p.pick(exact=True)
    unusual = f"where({x} > 1, {p.one('nan', 'inf', '-inf')}, {x})"
    return p.one(unusual, unusual, f"{x} * HALF", p.rounded(f"{x} * pi"), f"({x} > 0) & true", f"({x} > 0) | false")


@template(1)
def external(p):
    return f"doubled({p.pick(FLOAT, where=lambda v: v.type.rank == 1)})"


@template(2)
def division(p):
    x, y = p.pick(exact=True), p.one(p.pick(exact=True), 3, -2, "t", "s")
    return p.one(
        f"{x} // {y}", f"{x} % {y}", p.rounded(f"{x} / {y}"), f"{x} ** {p.one(2, 3)}", f"div({x}, 3)", f"pow({x}, 2)"
    )


@template(3)
def smooth(p):
    function = p.one("tanh", "sigmoid", "gelu", "gelu_tanh", "silu", "softplus", "erf", "relu", "abs", "neg", "atan")
    return p.rounded(f"{function}({p.pick()})")


@template(2)
def steep(p):
    x = p.pick(exact=True)
    function = p.one("exp", "expm1", "sin", "cos", "sqrt", "log1p", "log", "rsqrt")
    return p.rounded(f"{function}(clamp({x} to {p.float}, {0.25 if function in ('log', 'rsqrt') else -0.75}, 3))")


@template(2)
def angles(p):
    x, y = p.pick(exact=True), p.pick(exact=True)
    function = p.one("tan", "asin", "acos", "sinh", "cosh", "exp2", "log2")
    bounded = f"{function}(clamp({x} to {p.float}, {0.25 if function == 'log2' else -0.75}, 0.75))"
    return p.rounded(p.one(bounded, bounded, bounded, f"atan2({x}, abs({y}) + 0.5)"))


@template(1)
def listed(p):
    row = p.pick(FLOAT, where=lambda v: v.type.rank == 1)
    return f"[Pair({row}), Pair(-{row}, {row}[0])][t % 2].{p.one('row', 'one')}"


@template(1)
def bits(p):
    x, y = p.pick(INT, BOOL), p.one(p.pick(INT), 1, 3, "t")
    return p.one(f"{x} ^ {y}", f"~{x}", f"({x} << {y}) % 16", f"{x} >> {y}")


@template(2)
def running(p):
    x = p.pick(exact=True, rank=1)
    over = f"over={p.axis(x)}"
    return p.one(
        f"cummax({x}, {over})",
        f"cumprod(sign({x}), {over})",
        f"scan(summed, {x}, {over})" if x.type.dtype.kind is INT else p.rounded(f"scan(summed, {x}, {over})"),
        f"searchsorted(sort({x}, {over})[0], {p.pick(exact=True)}, right=t > 0)" if x.type.rank == 1 else f"-{x}",
    )


@template(3)
def jumping(p):
    x, y = p.pick(exact=True), p.one(p.pick(exact=True), 0, 1)
    function, relation = p.one("floor", "ceil", "round", "sign", "square", "isnan", "isinf"), p.one(*RELATIONS)
    return p.one(f"{function}({x})", f"{x} {relation} {y}", f"{x} to {p.one(*DTYPES)}", f"{x} {p.one('&', '|')} {y}")


@template(2)
def choosing(p):
    mask, x = p.pick(BOOL), p.pick()
    return p.one(f"where({mask}, {x}, {p.pick()})", f"masked_fill({x}, !{mask}, 1)", f"where({mask}, 2, {x})")


@template(4)
def reduction(p):
    function = p.one("sum", "sum", "mean", "max", "min", "any", "all", "var", "logsumexp", "argmax", "argmin", "prod")
    x = p.pick(*[INT] * (function == "prod"), exact=function.startswith("arg"), rank=1)
    text = p.one(
        f"{function}({x})",
        *[f"{function}({x}, over={p.axis(x)})"] * 3,
        f"{function}({x}, over=({p.axis(x)}, {p.axis(x)}))",
    )
    if function == "prod":  # A huge factor would magnify the rounding in whatever it is later multiplied by.
        return f"{text} % 11"
    return text if function in ("max", "min") else p.rounded(text)


@template(3)
def along(p):
    function = p.one("softmax", "log_softmax", "layer_norm", "rms_norm", "cumsum")
    x = p.pick(exact=function.endswith("norm"), rank=1)
    return p.rounded(f"{function}({x}, over={p.axis(x)}{', eps=0.5' * function.endswith('norm')})")


@template(3)
def moving(p):
    x = p.pick(rank=1)
    over = f"over={p.axis(x)}"
    return p.one(
        f"flip({x}, {over})",
        f"roll({x}, {p.one('t', 1, -3)}, {over})",
        f"pad({x}, {p.one(0, 2)}, {p.one(1, p.size())}, {over}, value={p.one(0, 1)})",
        f"concat({x}, {p.pick()}, {over})",
        f"stack({x}, {p.pick()})",
    )


@template(5)
def product(p):
    x, y = p.pick(FLOAT, INT, rank=1), p.pick(FLOAT, INT, rank=1)
    operands = [x, y, p.pick(FLOAT, INT)][: p.one(2, 2, 2, 3)]
    labels = list(dict.fromkeys(label for v in operands for label in p.labels(v)))
    output = p.random.sample(labels, p.random.randint(0, min(len(labels), 3)))
    pattern = f"{', '.join(' '.join(p.labels(v)) for v in operands)} -> {' '.join(output)}"
    return p.rounded(
        p.one(f"{x} @ {y}", f"matmul({x}, {y})", *[f"einsum({', '.join(map(str, operands))}: {pattern})"] * 4)
    )


@template(4)
def pattern(p):
    x = p.pick(rank=1)
    labels, given = p.labels(x), ""
    left = list(labels)
    if p.random.random() < 0.5:
        i, inner, outer = p.random.randrange(len(labels)), f"{p.new}i", f"{p.new}o"
        left[i], labels[i : i + 1], given = f"({outer} {inner})", [outer, inner], f", {inner}={p.one(1, 2, 5, 'P')}"
    function, extra = p.one("rearrange", "rearrange", "repeat", "reduce"), ""
    labels = p.random.sample(labels, len(labels))
    if function == "repeat":
        labels.insert(p.random.randint(0, len(labels)), p.one("2", "3", p.size()))
    elif function == "reduce":
        labels, extra = labels[1:], p.rounded(f", {p.one('sum', 'max', 'mean')}")
    if len(labels) > 1 and p.random.random() < 0.6:
        i = p.random.randrange(len(labels) - 1)
        labels[i : i + 2] = [f"({labels[i]} {labels[i + 1]})"]
    return f"{function}({x}, {' '.join(left)} -> {' '.join(labels)}{extra}{given})"


@template(1)
def splitting(p):
    x = p.pick(rank=1)
    *others, last = p.labels(x)
    even, others = p.one(x, f"concat({x}, -{x}, over={last})"), " ".join(others)
    targets = p.one(f"{p.new}, _", f"{p.new}, {p.new}r")
    return f"{targets} = split({even}, {others} (2 {p.new}h) -> {others} {p.new}h)"


@template(1)
def losing(p):
    x = p.pick(FLOAT, rank=1)
    over = p.axis(x)
    labels = f"argmax({p.pick(exact=True, where=lambda v: v.layout[1] == x.layout[1])}, over={over})"
    return p.rounded(f"cross_entropy({x}, {labels}, over={over}{p.one('', ', ignore=0')})")


@template(4)
def slicing(p):
    x, n = p.pick(rank=1), p.size()
    forms = [":", ":", ":", "1:", ":-1", "1:-1", "::2", "1::3", "-2:", ":P", f":{n}", f"{n}:", "0", "-1", "t", "None"]
    return f"{x}[{'..., ' * p.one(0, 0, 1)}{', '.join(p.one(*forms) for _ in range(p.random.randint(1, x.type.rank)))}]"


@template(4)
def gathering(p):
    x, ids = p.pick(rank=1), p.pick(INT)
    size = p.axis(x)
    safe = p.one(f"(({ids} to i64) % max({size}, 1))", f"(({ids} to i64) % 2 - 1)", ids)
    skip = ":, " * [axis.name for axis in x.type.axes].index(size)
    return p.one(
        f"{x}[{skip}{safe}]",
        f"{x}[{safe}, ..., {safe}]",
        f"take_along({x}, {safe}, over={size})",
        p.one(f"scatter_max({x}, {safe}, -{x}[{skip}{safe}], over={size})", f"{x}[{safe}]")
        if x.exact
        else f"{x}[{safe}]",
        f"one_hot({safe}, {size})",
        f"scatter_add({x}, {safe}, {x}[{safe}])" if x.type.dtype.kind is INT else f"{x}[{safe}]",
    )


@template(3)
def masking(p):
    x, mask = p.pick(rank=1), p.one(f"{p.pick(exact=True, rank=1)} > 0", p.pick(exact=True, rank=1))
    return p.one(
        f"{x}[{mask}]",
        f"{x}[..., {mask}]",
        f"nonzero({mask})",
        f"nonzero({mask})[1]",
        f"nonzero({mask}, size=R)",
        p.rounded(f"{p.one('sum', 'mean', 'max')}({x}[{mask}] * 2)"),
    )


@template(1)
def ordering(p):
    x = p.pick(exact=True, rank=1)
    call = p.one(f"sort({x}, over={p.axis(x)}, descending=t > 0)", f"topk({x}, 2, over={p.axis(x)})")
    return f"{call}[{p.one(0, 1)}]"


@template(1)
def making(p):
    n, m = p.size(), p.one(p.size(), "m", *DIMS)
    filled = p.one(f"full(Real[{n} {m}], s)", f"zeros(Real[{m}])", f"ones({p.one(*DTYPES)}[{n}])")
    return p.one(f"arange({n})", f"causal[{n} {m}]", f"eye({n}) to Real", filled, filled)


@template(2)
def attention(p):
    x, y = p.pick(FLOAT, exact=True, rank=2), p.pick(FLOAT, exact=True, rank=2)
    (*batch, n, d), m = p.labels(x), f"{p.new}m"
    batch = " ".join(batch)
    mask = p.one(
        f"!causal[{n} {m}]", f"arange({m}) > arange({n})[:, None] + t", f"arange({m}) >= 3", f"arange({m}) < 0"
    )
    scores = f"einsum({x}, {y}: {batch} {n} {d}, {batch} {m} {d} -> {batch} {n} {m}) |> masked_fill({mask}, -inf)"
    return p.rounded(
        f"{scores} |> softmax(over={m}) |> einsum({y}: {batch} {n} {m}, {batch} {m} {d} -> {batch} {n} {d})"
    )


@template(3)
def comprehension(p):
    x, y = p.pick(rank=1), p.pick(rank=1)
    n, m = x.type.axes[0].size, y.type.axes[-1].size
    return p.one(
        f"[{x}[i] * i for i in {n}]",
        f"[{x}[i + 1] - {x}[i] for i in max({n} - 1, 0)]",
        f"[{x}[i] + {y}[..., j] for i in {n}, j in {m}]",
        p.rounded(f"[sum([{x}[i + k] * (k - 1) for k in 2]) for i in {n} - 1]"),
        f"[{x}[{n} - 1 - i // 2] for i in {n}]",
        f"[sum({x}[:i]) for i in {n}]",
        f"[sum([{x}[i + k] * {y}[..., k] for k in {m}]) for i in max({n} - {m} + 1, 0)]",
        f"[{x}[{p.one('2 * i + k', 'i + 2 * k', 'i - k + 1')}] for i in max({n} - 2, 0) // 2, k in 2]",
    ).replace("?", "")


@template(3)
def loop(p):
    x, y, v = p.pick(rank=1, where=lambda _: not p.repeats), p.pick(), p.new
    body = p.one(
        f"{v}[i] = {v}[i] + {y}",
        f"{v}[i] = {x}[{x.type.axes[0].size} - 1 - i]",
        f"{v} = maximum({v}, {y}) - 1",
        f"{v} = roll({v}, 1, over={p.axis(x)})",
        f"{v}[:i] = {v}[1 : i + 1]",
        f"if i % 2 == 0:\n        {v}[i] = 1\n    else:\n        {v} = -{v}",
        f"if i > t:\n        break\n    {v}[i] = -{x}[i]",
    )
    return f"{v} = {x}\nfor i in {x.type.axes[0].size}:\n    {body}"


@template(2)
def branch(p):
    x, y, v = p.pick(), p.pick(), p.new
    condition = p.one("t > 0", f"{p.size()} > 3", f"any({p.pick(exact=True)} > 1)")
    change = p.one(f"{v} = {v} + {y}", f"{v}[0] = 1", f"{v}[..., 1:] = {v}[..., :-1]", f"{v}[::2] = 0")
    return f"{v} = {x}\nif {condition}:\n    {change}"


@template(2)
def convolving(p):
    x = p.pick(FLOAT, rank=2, where=lambda v: all(axis.name for axis in v.type.axes))
    over, channels = p.random.sample([axis.name for axis in x.type.axes], 2)
    name, size = p.one("conv", "conv_transpose"), p.one(1, 2, 3)
    shape = p.one(f"2 {channels}", f"{channels} {channels}") if name == "conv" else f"{channels} 2"
    ramp = f"cumsum(ones({x.type.dtype}[{shape} {p.new}k={size}]), over={p.new}k) * 0.25"
    options = f"stride={p.one(1, 2)}, padding={p.one(0, 1)}, dilation={p.one(1, 2)}"
    return p.rounded(f"{name}({x}, {ramp}, over={over}, channels={channels}, {options})")


@template(3)
def sliding(p):
    x = p.pick(FLOAT, exact=True, rank=1)
    over = "over=" + p.one(p.axis(x), f"({p.axis(x)}, {p.axis(x)})")
    options = f"{p.one(2, 3)}, {over}, stride={p.one(1, 2)}, padding={p.one(0, 1)}"
    size = p.one(1, 3, p.size())
    return p.rounded(
        p.one(
            f"windows({x}, {options}, dilation={p.one(1, 2)})",
            f"{p.one('max_pool', 'avg_pool')}({x}, {options}, ceil_mode={p.one('true', 'false')})",
            f"{p.one('adaptive_max_pool', 'adaptive_avg_pool')}({x}, {size}, {over})",
            f"resize({x}, {size}, {over}, mode={p.one('nearest', 'linear')})",
            f"pad({x}, {p.one(1, -1)}, 1, {over}, mode={p.one('constant', 'reflect', 'replicate', 'circular')})",
        )
    )


@template(2)
def drawing(p):
    x = p.pick(FLOAT, exact=True)
    type_ = f"{p.float}[{p.size()} {p.one('', p.size())}]"
    return (
        p.one(
            f"uniform({type_})",
            f"dropout({x}, 0.5)",
            f"categorical(where({x} > 0, 0.0, -inf) to f64, over={p.axis(x)})",
        )
        if p.one(0, 1, 1)
        else p.rounded(f"normal({type_})")
    )


@template(1)
def differentiating(p):
    x = p.pick(FLOAT)
    return p.rounded(p.one(f"grad(waves)({x})", f"value_and_grad(waves)({x})[0]"))
