"""Assignment through index tensors and masks, and the scatters, on every backend."""

import textwrap

import pytest
import torch

import shapescript

PARAMETERS = "x: f64[a b c], ids: i64[k], rows: f64[k c], mask: bool[a b]"
# Each is valid in ShapeScript and in Python. The ids that they use in one statement are distinct.
UPDATES = {
    "ids": """
        x[:, ids] = rows[None]
        x[1, ids, 1:] *= rows[:, 1:]
        x[ids % 3, :, ids % 2] = rows[:, 0, None]
        for t in range(2):
            x[ids[t] % 3] = x[t] * 2
    """,
    "masks": """
        x[mask] += 1
        x[x > 2] = 0
        x[:, mask[0]] = rows[0]
        x[..., rows[0] > 0] *= 3
    """,
}


def arguments():
    generator = torch.Generator().manual_seed(1)
    x, rows = (torch.randn(shape, dtype=torch.float64, generator=generator) for shape in ((3, 5, 4), (3, 4)))
    return x.requires_grad_(), torch.tensor([4, 0, -4]), rows.requires_grad_(), x[..., 0].detach() > 0


# These kernels are only interpreted, as compiling them is slow and other tests here do so.
@pytest.mark.parametrize("backend", ["native", "torch", "cuda-interpreter"])
@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.sampled
def test_updates_are_pytorchs(backend, name):
    body = textwrap.indent(textwrap.dedent(UPDATES[name]), "    ")
    ours = shapescript.compile(f"fn f({PARAMETERS}) -> f64[a b c]:{body}    return x", backend=backend).f
    x, ids, rows, mask = arguments()
    variables = {"x": x.clone(), "ids": ids, "rows": rows, "mask": mask}
    exec(textwrap.dedent(UPDATES[name]), variables)
    with torch.set_grad_enabled(backend != "cuda-interpreter"):
        got = ours(x, ids, rows, mask)
    torch.testing.assert_close(got, variables["x"])
    if got.requires_grad:
        weights = torch.randn_like(x)
        torch.testing.assert_close(*(torch.autograd.grad(y, [x, rows], weights) for y in (got, variables["x"])))


@pytest.mark.parametrize("dtype", ["bf16", "bool"])
def test_the_last_of_repeated_ids_wins(backend, dtype):
    source = f"fn f(mut x: {dtype}[n d], ids: i64[k], rows: {dtype}[k d]):\n    x[ids] = rows"
    put = shapescript.compile(source, backend=backend).f
    x, rows = (torch.randint(2, (n, 9)).to(torch.bool if dtype == "bool" else torch.bfloat16) for n in (4, 5))
    want = torch.stack([rows[3], x[1], x[2], rows[4]])
    put(x, torch.tensor([0, 3, 0, -4, 3]), rows)
    assert torch.equal(x, want)
    with pytest.raises(shapescript.DomainError, match="index out of range for an axis of size 4"):
        put(x, torch.tensor([0, 1, 2, 3, 4]), rows)


def test_a_row_that_is_overwritten_has_no_gradient():
    f = shapescript.compile("fn f(x: f64[n], ids: i64[k], rows: f64[k]) -> f64[n]:\n    x[ids] = rows\n    return x").f
    x, rows = (torch.randn(4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(f, (x, torch.tensor([2, 0, 2, 2]), rows))


def test_a_mask_takes_one_value_for_each_true_element(backend):
    f = shapescript.compile("fn f(x: [n m], v: [k]) -> [n m]:\n    x[x > 0] = v\n    return x", backend=backend).f
    assert f(torch.eye(2), torch.tensor([5.0, 6])).tolist() == [[5, 0], [0, 6]]
    with pytest.raises(shapescript.ShapeError, match="the mask selects 2 elements, but 3 are given"):
        f(torch.eye(2), torch.ones(3))


def test_scatters_along_any_axis(backend):
    source = """
fn f(x: [a b c], ids: i64[a k c], rows: [a k c], bytes: u8[b]) -> ([3 a b c], u8[b]):
    by_rows = scatter_add(x, ids[0, :, 0], rows, over=b)
    by_elements = stack(by_rows, scatter_add(x, ids, rows, over=b), scatter_max(x, ids, rows, over=b))
    return by_elements, scatter_max(bytes, ids[0, :, 0], rows[0, :, 0] * 50 to i32 to u8)
"""
    x, rows, ids = torch.randn(2, 4, 3), torch.randn(2, 7, 3), torch.randint(4, (2, 7, 3))
    bytes_, line = torch.tensor([0, 100, 130, 255], dtype=torch.uint8), ids[0, :, 0]
    want = [x.index_add(1, line, rows), x.scatter_add(1, ids, rows), x.scatter_reduce(1, ids, rows, "amax")]
    highest = bytes_.scatter_reduce(0, line, (rows[0, :, 0] * 50).int().byte(), "amax")
    got = shapescript.compile(source, backend=backend).f(x, ids, rows, bytes_)
    torch.testing.assert_close(got, (torch.stack(want), highest))
