"""Makes random chains of products, norms, softmaxes and views, large enough to fill a tensor core.

Each axis is a dim, whose name is a capital, or a run-time size.
"""

import torch

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
SMALL, LARGE = (2, 3, 4), (4, 5, 8, 16, 16, 19, 24, 32, 40, 64, 72)


def spaced(axes):
    return " ".join(axes)


class Chain:
    def __init__(self, random):
        self.random, self.dtype = random, random.choice(list(DTYPES))
        self.sizes, self.dims, self.parameters, self.lines = {}, [], {}, []
        self.axes = [
            *(self.new_axis(SMALL) for _ in range(random.choice([0, 0, 1, 1, 2]))),
            self.new_axis(),
            self.new_axis(),
        ]
        self.x = self.parameter(self.axes)
        self.values = {self.x: self.axes}
        links = [self.product] * 5 + [self.softmax, self.activation] * 2
        links += [self.norm, self.attention, self.residual, self.transpose, self.pooling, self.gate]
        for i in range(random.randint(1, 6)):
            expression, self.axes = random.choice(links)(self.x, random.choice(self.axes[-2:]))
            self.x = f"v{i}"
            self.lines.append(f"{self.x} = {expression}")
            self.values[self.x] = self.axes
        self.results = [self.x, *random.sample(list(self.values)[1:], random.random() < 0.3)]

    def source(self, dtype):
        parameters = ", ".join(f"{name}: {dtype}[{spaced(axes)}]" for name, axes in self.parameters.items())
        results = ", ".join(f"{dtype}[{spaced(self.values[name])}]" for name in self.results)
        body = [*self.lines, f"return {', '.join(self.results)}"]
        return "\n".join([*self.dims, f"fn f({parameters}) -> ({results}):", *(f"    {line}" for line in body)])

    def arguments(self):
        generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        shapes = ([self.sizes[axis] for axis in axes] for axes in self.parameters.values())
        return [torch.randn(shape, generator=generator).to(DTYPES[self.dtype]) for shape in shapes]

    def new_axis(self, choices=LARGE):
        name, size = f"{self.random.choice('AAAaa')}{len(self.sizes)}", self.random.choice(choices)
        self.dims += [f"dim {name} = {size}"] * name.isupper()
        self.sizes[name] = size
        return name

    def parameter(self, axes):
        self.parameters[name := f"p{len(self.parameters)}"] = axes
        return name

    def replaced(self, old, new):
        return [new if axis == old else axis for axis in self.axes]

    def product(self, x, axis):
        new = self.new_axis()
        weight = [*self.axes[:-2] * (self.random.random() < 0.2), *self.random.sample([axis, new], 2)]
        pattern = f"{spaced(self.axes)}, {spaced(weight)} -> {spaced(self.replaced(axis, new))}"
        return f"einsum({x}, {self.parameter(weight)}: {pattern}) * 0.25", self.replaced(axis, new)

    def norm(self, x, axis):
        return f"{self.random.choice(['layer_norm', 'rms_norm'])}({x}, over={axis}, eps=0.1)", self.axes

    def softmax(self, x, axis):
        return f"softmax({x}, over={axis}) * 2", self.axes

    def attention(self, x, _):
        (*batch, n, m), new = self.axes, self.new_axis()
        if self.sizes[n] <= self.sizes[m] and self.random.random() < 0.6:
            x = f"masked_fill({x}, !causal[{n} {m}], -inf)"
        return f"softmax({x}, over={m}) @ {self.parameter([*batch, m, new])}", [*batch, n, new]

    def activation(self, x, axis):
        return f"{self.random.choice(['gelu', 'tanh', 'silu'])}({x}) + {self.parameter([axis])}", self.axes

    def residual(self, x, _):
        return (
            f"{x} + {self.random.choice([name for name, axes in self.values.items() if axes == self.axes])}",
            self.axes,
        )

    def transpose(self, x, _):
        order = self.random.sample(self.axes, len(self.axes))
        return f"rearrange({x}, {spaced(self.axes)} -> {spaced(order)})", order

    def pooling(self, x, axis):
        if len(self.axes) == 2:
            return f"{x} - mean({x}, over={axis})", self.axes
        return f"mean({x}, over={axis})", [other for other in self.axes if other != axis]

    def gate(self, x, axis):
        if not axis.isupper() or self.sizes[axis] % 2:
            return self.activation(x, axis)
        half = f"A{len(self.sizes)}"
        self.sizes[half] = self.sizes[axis] // 2
        self.dims.append(f"dim {half} = {axis} / 2")
        whole = self.replaced(axis, self.random.choice([f"(2 {half})", f"({half} 2)"]))
        self.lines.append(f"{x}a, {x}b = split({x}, {spaced(whole)} -> {spaced(self.replaced(axis, half))})")
        return f"{x}a * tanh({x}b)", self.replaced(axis, half)
