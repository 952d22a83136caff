"""`to_jax`: calls, errors, JAX's transformations, and sharding over four host devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from test_docs import ROOT, blocks, save

import shapescript
from shapescript import CompileError, DomainError, DTypeError, ShapeError
from stablehlo import xla

SOURCE = """
struct Layer(d):
    weight: [d d]
    bias: [d] = 0

fn mlp(x: [... d], up: [d h], down: [h d]) -> [... d] = x + tanh(x @ up) @ down

fn deep(x: [d], layers: Layer(d)[count], gain = 2.0) -> [d]:
    for layer in layers:
        x = sin(x @ layer.weight + layer.bias) * gain
    return x

fn halved(layer: Layer(d)) -> Layer(d) = Layer(layer.weight / 2, layer.bias / 2)
fn look_up(table: [v d], ids: i64[n]) -> [n d] = table[ids]
fn peak(x: [n]) -> [] = max(x)
fn noisy(x: [n], key: int) -> [n] = x + uniform([n]) + key
fn counted(n: size) -> i64[n] = arange(n)
fn spread(x: [], n: size) -> [] = sum(arange(n) * x)

fn remember(mut history: [n], x: [], seen: size) -> []:
    history[seen] = x
    return mean(history[: seen + 1])

fn shrunk(x: []) -> []:
    while x > 1:
        x /= 2
    return x
"""
X, UP, DOWN = (np.random.default_rng(0).normal(0, 0.4, shape).astype("f") for shape in ((8, 4), (4, 6), (6, 4)))
MODULE = shapescript.compile(SOURCE)


def for_jax(name):
    return xla.for_jax(getattr(MODULE, name))


def plain_mlp(x, up, down):
    return x + jnp.tanh(x @ up) @ down


def loss(f):
    return lambda *arguments: (f(*arguments) ** 2).sum()


def assert_close(got, want):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5), got, want)


TRANSFORMS = {
    "jit": lambda f: f,
    "grad": lambda f: jax.grad(loss(f), (0, 2)),
    "vmap of grad": lambda f: jax.vmap(jax.grad(loss(f), 1), (0, None, None)),
    "grad of vmap": lambda f: jax.grad(loss(jax.vmap(f, (0, None, None))), 1),
    "hessian": lambda f: jax.hessian(loss(f), 1),
    "transposed tangents": lambda f: (
        lambda x, *rest: jax.linear_transpose(
            jax.vmap(lambda t: jax.jvp(lambda y: f(y, *rest), (x,), (t,))[1]), x[None]
        )(x[None])
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transformations(transform):
    assert_close(*(jax.jit(transform(f))(X, UP, DOWN) for f in (for_jax("mlp"), plain_mlp)))


def test_pytrees_have_gradients_and_can_be_mapped():
    def plain(x, layers, gain):
        for layer in layers:
            x = jnp.sin(x @ layer["weight"] + layer.get("bias", 0)) * gain
        return x

    layers, gains = [{"weight": X[:4], "bias": X[0]}, {"weight": X[4:]}], jnp.array([1.0, 3.0])
    mapped = (jax.vmap(jax.grad(loss(f), 1), (None, None, 0)) for f in (for_jax("deep"), plain))
    assert_close(*(jax.jit(f)(X[1], layers, gains) for f in mapped))
    halved = jax.jit(for_jax("halved"))(MODULE.Layer(X[:4], X[0]))
    assert isinstance(halved, MODULE.Layer) and halved.bias.tolist() == (X[0] / 2).tolist()


def test_the_errors_are_those_of_the_other_backends():
    for name, arguments in [("mlp", (X, UP, UP)), ("peak", (X[0, :0],)), ("look_up", (X, X[0]))]:
        with pytest.raises((ShapeError, DTypeError)) as native:
            getattr(MODULE, name)(*arguments)
        with pytest.raises(native.type) as traced:
            jax.jit(for_jax(name))(*arguments)
        assert str(traced.value).startswith(str(native.value))


def test_a_failed_value_check_is_raised_under_every_transformation():
    look_up, message = for_jax("look_up"), r"model.ss:14:\d+: index out of range for an axis of size 8: .*\[1, 9\]"
    with pytest.raises(DomainError, match=message):
        look_up(X, jnp.array([1, 9]))
    with pytest.raises(DomainError, match=message):
        jax.vmap(look_up, (None, 0))(X, jnp.array([[1, 2], [1, 9]]))
    gradient = jax.jit(jax.grad(loss(look_up)))
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        gradient(X, jnp.array([1, 9])).block_until_ready()
    assert_close(gradient(X, jnp.array([1, 1]))[1], 4 * X[1])


def test_a_failed_assert_names_its_place_and_its_step():
    source = "fn f(x: [a b]) -> [a b]:\n    for t in 9:\n        assert x > t\n    return x"
    function, messages = shapescript.compile(source).f, set()
    for f in (function, shapescript.to_jax(function)):
        with pytest.raises(DomainError) as failure:
            f(np.float32([[7, 8, 9], [6, 5, 4]]))
        messages.add(str(failure.value))
    assert len(messages) == 1 and "4" in messages.pop()


def test_a_mut_argument_is_returned_and_a_traced_size_needs_no_new_compilation():
    remember, history, means = jax.jit(for_jax("remember")), jnp.full(3, jnp.nan, jnp.float32), []
    for seen, x in enumerate([2.0, 4.0, 9.0]):
        mean, history = remember(history, jnp.float32(x), seen)
        means.append(float(mean))
    assert (means, history.tolist(), remember._cache_size()) == ([2, 3, 5], [2, 4, 9], 1)
    with pytest.raises(
        jax.errors.JaxRuntimeError, match="argument `seen` of `remember` should be a size, so at least 0, got -1"
    ):
        jax.block_until_ready(remember(history, jnp.float32(0), -1))
    assert remember(history, jnp.float32(0), 0)[0] == 0


def test_a_size_that_gives_a_shape_must_be_static():
    assert jax.jit(for_jax("counted"), static_argnums=0)(3).tolist() == [0, 1, 2]
    assert for_jax("spread")(2.0, jnp.int32(3)) == 6
    for name, arguments in [("counted", (3,)), ("spread", (X[0, 0], 3))]:
        with pytest.raises(CompileError, match=r"(?s)E0601.*the value of `n`.*static_argnums"):
            jax.jit(for_jax(name))(*arguments)


def test_what_has_no_derivative_is_refused():
    with pytest.raises(CompileError, match=r"(?s)model.ss:25:5.*E0601.*`for` loop"):
        jax.grad(for_jax("shrunk"))(jnp.float32(5))
    with pytest.raises(DTypeError, match="argument `gain` of `deep` is a number, which has no derivative"):
        jax.grad(lambda gain: for_jax("deep")(X[0], [], gain).sum())(2.0)


def test_random_numbers_follow_the_key():
    noisy, x = for_jax("noisy"), jnp.zeros(5)
    keys = jax.random.split(jax.random.key(0))
    rows = jax.vmap(lambda key: noisy(x, 0, key_=key))(keys)
    assert (rows[0] != rows[1]).all() and (rows[1] == noisy(x, 0, keys[1])).all()
    torch.manual_seed(0)
    seed = int(torch.randint(2**63 - 1, ()))
    torch.manual_seed(0)
    assert noisy(x, 0, seed).tolist() == MODULE.noisy(torch.zeros(5), 0).tolist()
    with pytest.raises(TypeError, match="missing the argument 'key_'"):
        noisy(x, 0)
    with pytest.raises(DTypeError, match=r"should be one key of `jax.random`"):
        noisy(x, 0, keys)


def test_wrong_uses():
    with pytest.raises(TypeError, match=r"takes a function of a `.ss` file, not module"):
        shapescript.to_jax(MODULE)
    with pytest.raises(DTypeError, match="argument `x` of `peak` should be a JAX or a NumPy array, got a PyTorch"):
        for_jax("peak")(torch.ones(2))
    with pytest.raises(ShapeError, match="argument `x` of `peak` has the symbolic shape"):
        jax.eval_shape(for_jax("peak"), jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), X.dtype))
    with pytest.raises(DomainError, match="argument `ids` of `look_up` holds values that do not fit in i32"):
        for_jax("look_up")(X, np.int64([2**32]))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded_arguments_are_never_gathered(kind):
    """The rows are cut over one axis of the mesh, and the hidden width over the other."""
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind, kind))
    partitions = P("data"), P(None, "model"), P("model")
    arguments = [jax.device_put(x, NamedSharding(mesh, p)) for x, p in zip((X, UP, DOWN), partitions, strict=True)]
    step = jax.jit(jax.grad(loss(for_jax("mlp")), (0, 1))).lower(*arguments).compile()
    assert "all-reduce" in step.as_text() and "all-gather" not in step.as_text()
    got = step(*arguments)
    assert_close(got, jax.jit(jax.grad(loss(plain_mlp), (0, 1)))(X, UP, DOWN))
    assert [x.addressable_shards[0].data.shape for x in got] == [(4, 4), (4, 3)]


def test_explicit_sharding_passes_through_any_number_of_axes():
    mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Explicit,))
    got = jax.jit(for_jax("mlp"))(jax.device_put(X.reshape(2, 4, 4), NamedSharding(mesh, P(None, "data"))), UP, DOWN)
    assert got.sharding.spec == P(None, "data", None)
    assert_close(np.reshape(np.asarray(got), X.shape), X + np.tanh(X @ UP) @ DOWN)


def test_inside_shard_map():
    mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,))
    sharded = jax.shard_map(for_jax("mlp"), mesh=mesh, in_specs=(P("data"), P(), P()), out_specs=P("data"))
    assert_close(*(jax.jit(jax.grad(loss(f), 1))(X, UP, DOWN) for f in (sharded, plain_mlp)))


def test_the_example_in_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = list(blocks(ROOT / "docs/deploying.md"))
    (at,) = (i for i, (_, label, _) in enumerate(found) if label == "net.ss")
    save(*found[at][1:])
    exec(found[at + 1][2], variables := {})
    assert len(variables["x"].addressable_shards) == 4
