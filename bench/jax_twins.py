"""The workloads in JAX, by the name of their ShapeScript function."""

import jax
import jax.numpy as jnp
from einops import rearrange, reduce


def gelu(x):
    return jax.nn.gelu(x, approximate=False)


def norm(x, axis=-1):
    centred = x - x.mean(axis, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(axis, keepdims=True) + 1e-5)


def spotter(images, embedding, token_up, token_down, channel_up, channel_down, classifier):
    x = rearrange(images, "b 1 (row y) (column x) -> b (row column) (y x)", y=4, x=4) @ embedding
    x = x + (gelu(norm(x).mT @ token_up) @ token_down).mT
    x = x + gelu(norm(x) @ channel_up) @ channel_down
    return norm(x).mean(1) @ classifier


def attend(*operands):
    return jax.nn.dot_product_attention(*(x.swapaxes(1, 2) for x in operands), is_causal=True).swapaxes(1, 2)


def lstm(x, from_input, from_state, bias):
    def step(state, gates):
        i, f, g, o = jnp.split(gates + state[0] @ from_state, 4, axis=-1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    zeros = jnp.zeros((x.shape[0], from_state.shape[0]))
    return jax.lax.scan(step, (zeros, zeros), (x @ from_input + bias).swapaxes(0, 1))[1].swapaxes(0, 1)


def gated(x, gate, up, down):
    normed = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5)
    return x + (jax.nn.silu(normed @ gate.T) * (normed @ up.T)) @ down


TWINS = {
    "forward": spotter,
    "mlp": lambda x, up, down: x + gelu(norm(x) @ up) @ down,
    "norm_gelu": lambda x, gain, bias: x + gelu(norm(x) * gain + bias),
    "gemm": jnp.matmul,
    "attend": attend,
    "energy": lambda r, q: jnp.where(jnp.abs(r[:, None] - r) <= 0.2, q[:, None] * q, 0).sum(),
    "lstm": lstm,
    "linear": lambda x, weight, bias: gelu(x @ weight.T + bias),
    "gated": gated,
    "batched": jnp.matmul,
    "standardise": lambda x: norm(x, 0),
    "loss": lambda x, labels: (jax.nn.logsumexp(x, 1) - jnp.take_along_axis(x, labels[:, None], 1)[:, 0]).mean(),
    "nearest": lambda x, centres: (jnp.square(centres).sum(1) - 2 * x @ centres.T).argmin(1),
    "diffuse": lambda u: (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) * 0.2,
    "depthwise": lambda x, f: jax.lax.conv_general_dilated(
        x[None], f[:, None], (1, 1), "VALID", feature_group_count=len(f)
    )[0],
    "pool": lambda x: reduce(x, "b c (h 2) (w 2) -> b c h w", "max"),
    "symmetrise": lambda a, c: (a + c.T) / 2,
    "chances": jax.nn.softmax,
    "running_total": lambda x: x.cumsum(1),
}
