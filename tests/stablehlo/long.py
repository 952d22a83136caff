"""Generated programs and whole models, on XLA and on IREE. `make test-stablehlo` runs this, and CI does not."""

import sys
from pathlib import Path

import iree.compiler
import iree.runtime
import jax
import numpy as np
import pytest
import torch
from generator.agreement import Case

import shapescript
from shapescript.commands import ssc
from stablehlo import xla

EXAMPLES = Path(__file__).parents[2] / "examples"
SPOTTER = EXAMPLES / "spotter/spotter.ss"
sys.path.append(str(EXAMPLES / "pretrained"))


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("for_gradients", [False, True])
def test_generated_programs(seed, for_gradients):
    case = Case.of(seed, "native", for_gradients)
    case.rounds = (0, 1)
    print(case)
    with xla.in_place_of_native():
        case.check()


def spotter_arguments(count):
    shapes = (count, 1, 16, 16), (16, 32), (16, 64), (64, 16), (32, 64), (64, 32), (32, 4)
    return [torch.randn(shape) / 4 for shape in shapes]


def test_the_spotter_and_its_gradients_on_xla():
    arguments = [x.requires_grad_() for x in spotter_arguments(5)]
    want = shapescript.load(SPOTTER, backend="torch").forward(*arguments)
    with xla.in_place_of_native():
        got = shapescript.load(SPOTTER).forward(*arguments)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), arguments) for y in (got, want)), rtol=1e-4, atol=1e-4
    )


def compiled_by_iree(module, name):
    compiled = iree.compiler.compile_str(
        module, target_backends=["llvm-cpu"], extra_args=["--iree-llvmcpu-target-cpu=host"]
    )
    function = iree.runtime.load_vm_flatbuffer(compiled, driver="local-sync")[name]
    return lambda *tensors: torch.tensor(function(*(x.numpy() for x in tensors)).to_host())


def on_iree(source, name, folder, *options):
    assert ssc([str(source), "--emit", "stablehlo", "--function", name, *options, "-o", str(folder / "module.bc")]) == 0
    return compiled_by_iree((folder / "module.bc").read_bytes(), name)


def test_the_spotter_on_iree(tmp_path):
    forward, arguments = on_iree(SPOTTER, "forward", tmp_path, "--size", "b=7"), spotter_arguments(7)
    torch.testing.assert_close(forward(*arguments), shapescript.load(SPOTTER, backend="torch").forward(*arguments))


def test_iree_takes_dynamic_sizes_in_a_function_of_matrices(tmp_path):
    path = tmp_path / "mlp.ss"
    path.write_text("fn mlp(x: [m d], up: [d h], down: [h d]) -> [m d] = x + gelu(layer_norm(x, over=d) @ up) @ down")
    mlp = on_iree(path, "mlp", tmp_path)
    for m, d, h in ((1, 3, 2), (7, 16, 9)):
        arguments = torch.randn(m, d), torch.randn(d, h) / 4, torch.randn(h, d) / 4
        torch.testing.assert_close(mlp(*arguments), shapescript.load(path, backend="torch").mlp(*arguments))


def test_the_spotter_on_iree_after_shape_refinement(tmp_path):
    path, arguments = tmp_path / "spotter.bc", spotter_arguments(3)
    assert ssc([str(SPOTTER), "--emit", "stablehlo", "--function", "forward", "-o", str(path)]) == 0
    refined, _ = xla.specialised(path.read_bytes(), "forward", [x.numpy() for x in arguments])
    got = compiled_by_iree(refined, "main")(*arguments)
    torch.testing.assert_close(got, shapescript.load(SPOTTER, backend="torch").forward(*arguments))


def test_gpt2_with_its_published_weights():
    import checkpoints

    _, weights = checkpoints.load("gpt2", checkpoints.download("gpt2"))
    oracle, program = (shapescript.load(EXAMPLES / "pretrained/gpt2.ss", backend=name) for name in ("torch", "native"))
    ids = torch.tensor([[464, 46371, 28356, 19952, 262, 16046, 11, 290]])

    def assert_close(got, want):
        assert (xla.to_torch(got) - want).norm() <= 1e-5 * want.norm()

    with torch.no_grad():
        want = oracle.logits(ids, weights)
        with xla.in_place_of_native():
            assert_close(program.logits(ids, weights), want)
    # One compilation serves every step, as the position is traced.
    advance, model = (
        jax.jit(shapescript.to_jax(program.advance)),
        jax.device_put({k: v.numpy() for k, v in weights.state_dict().items()}),
    )
    cache = program.Cache(*jax.numpy.full((2, 12, 1, 12, 16, 64), np.nan, np.float32))
    for start in range(ids.shape[1]):
        scores, cache = advance(ids[:, start : start + 1].numpy(), start, model, cache)
        assert_close(scores, want[:, start])
    assert advance._cache_size() == 1
