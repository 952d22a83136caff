"""Convolutions with enough channels to go across the lanes, with the layers after them, and Winograd's algorithm."""

import pytest
import torch
import torch.nn.functional as F
from guarded import guarded

import shapescript
from shapescript.commands import ssc

SOURCE = """
fn plain(x: [b c h w], k: [o c 3 3]) -> [b o h w] = conv(x, k, over=(h, w), padding=1)

fn chain(x: [2 3 h=18 w=13], stem: [24 3 5 5], each: [24 1 3 3], mix: [40 24 1 1], bias: [40]) -> ([2 40 5 4], [2 5 4]):
    y = conv(x, stem, over=(h, w), stride=2, padding=2) |> relu |> max_pool(3, over=(h, w), stride=2, padding=1)
    z = conv(conv(y, each, over=(h, w), padding=1, groups=24) + y, mix, over=(h, w)) + bias[:, None, None]
    return z, sum(z as [2 c=40 5 4], over=c)

fn grouped(x: [b 8 n], k: [32 4 3]) -> [b 32 n] = conv(x, k, over=n, padding=2, dilation=2, groups=2)

fn deep(x: [1 48 h=7 w=6], k: [48 48 3 3]) -> [1 48 5 4]:
    return conv(conv(x, k, over=(h, w), padding=1) % 3, k, over=(h, w))
"""


def small(*shape):
    """Sums of these are exact, in any order, and so are Winograd's halves and quarters."""
    return guarded(torch.randint(-2, 3, shape).float())


@pytest.fixture(scope="module")
def ours():
    return shapescript.compile(SOURCE)


@pytest.fixture(params=[lambda x: x, shapescript.freeze], ids=["changing", "frozen"])
def given(request):
    return request.param


def test_any_sizes(ours, given):
    for b, c, h, w, o in [(2, 50, 23, 13, 70), (1, 48, 4, 9, 48), (1, 5, 9, 4, 37), (3, 60, 1, 1, 2), (0, 2, 3, 3, 20)]:
        x, k = small(b, c, h, w), small(o, c, 3, 3)
        assert torch.equal(ours.plain(x, given(k)), F.conv2d(x, k, padding=1)), (b, c, h, w, o)


def test_a_chain_of_layers(ours, given):
    x, weights = small(2, 3, 18, 13), [small(24, 3, 5, 5), small(24, 1, 3, 3), small(40, 24, 1, 1), small(40)]
    y = F.max_pool2d(F.conv2d(x, weights[0], None, 2, 2).relu(), 3, 2, 1)
    z = F.conv2d(F.conv2d(y, weights[1], padding=1, groups=24) + y, *weights[2:])
    assert all(map(torch.equal, ours.chain(x, *given(weights)), (z, z.sum(1))))


def test_groups(ours, given):
    x, k = small(3, 8, 21), small(32, 4, 3)
    assert torch.equal(ours.grouped(x, given(k)), F.conv1d(x, k, None, 1, 2, 2, 2))


def test_one_winograd_layer_after_another(ours):
    x, k = small(1, 48, 7, 6), small(48, 48, 3, 3)
    assert torch.equal(ours.deep(x, shapescript.freeze(k)), F.conv2d(F.conv2d(x, k, padding=1) % 3, k))


def test_winograd_rounds_as_well_as_pytorch_and_keeps_a_nan_to_its_windows(ours):
    torch.manual_seed(0)
    x, k = torch.randn(1, 64, 25, 24), torch.randn(64, 64, 3, 3)
    exact = F.conv2d(x.double(), k.double(), padding=1)
    assert (ours.plain(x, k) - exact).norm() < 2 * (F.conv2d(x, k, padding=1) - exact).norm()
    x[0, 3, 10, 11] = x[0, 5, 24, 0] = torch.nan
    assert torch.equal(ours.plain(x, k).isnan(), F.conv2d(x.double(), k.double(), padding=1).isnan())


def test_the_host_chooses_winograd_by_the_sizes(tmp_path, capsys):
    (path := tmp_path / "a.ss").write_text(SOURCE.split("fn chain")[0])
    assert ssc([str(path), "--target", "cpu", "--emit", "kernels"]) == 0
    assert "only when Winograd's algorithm pays" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("taken", "side", "window", "stride"), [(48, 24, 3, 1), (30, 11, 3, 2), (17, 10, 4, 2), (3, 9, 2, 3)]
)
def test_both_gradients(taken, side, window, stride):
    x, k = small(1, taken, side, side + 1).requires_grad_(), small(48, taken, window, window).requires_grad_()
    types = f"x: [1 {taken} h={side} w={side + 1}], k: [48 {taken} {window} {window}]"
    ours = shapescript.compile(f"fn f({types}) -> [1 48 ?y ?z] = conv(x, k, over=(h, w), stride={stride}, padding=1)").f
    results = ours(x, k), F.conv2d(x, k, None, stride, 1)
    pull = small(*results[1].shape)
    assert all(map(torch.equal, *(torch.autograd.grad(y, (x, k), pull) for y in results)))


@pytest.mark.parametrize("window", [3, 4])
def test_a_transposed_convolution_keeps_a_nan_to_its_window(window, backend):
    text = f"fn f(x: [b 2 n], k: [2 3 {window}]) -> [b 3 ?m] = conv_transpose(x, k, over=n, stride=2, padding=1)"
    x, k = small(1, 2, 9), small(2, 3, window)
    x[0, 1, 4] = torch.nan
    wanted = F.conv_transpose1d(x.double(), k.double(), None, 2, 1).float()
    torch.testing.assert_close(shapescript.compile(text, backend=backend).f(x, k), wanted, equal_nan=True)
