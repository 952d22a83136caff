"""The first NaN."""

import pickle
import warnings

import numpy as np
import pytest
import torch

import shapescript

SOURCE = """\
fn chain(x: [batch d], w: [d h]) -> [batch h]:
    y = relu(x @ w) * 2
    z = log(y - 1)
    return softmax(z + sqrt(y - 2), over=h)

fn decay(x: [n]) -> [n]:
    for t in 8:
        x = x - 1
        x = x + 0 * sqrt(x)
    return x

fn guarded(x: [n]) -> [] = sum(where(x > 0, sqrt(x), 0))
fn masked(x: [n]) -> [?k] = log(x)[x > 0]
fn asked(x: [n]) -> [n] = where(isnan(log(x)), 0, log(x))
fn slope(x: [n]) -> [n] = grad(guarded)(x)
fn product(a: [m k], b: [k n]) -> [m n] = a @ b
fn best(x: [n]) -> i64[] = argmax(log(x))

fn lengths(x: [steps d]) -> []:
    total = zeros([])
    for t in steps:
        total += sqrt(sum(x[t] * x[t]))
    return total

fn scatter(mut into: [n], ids: i64[k], x: [k], scale: float):
    into[ids] = cumsum(x) * (scale / scale)

fn pairs(x: [n]) -> [n n] = sqrt(einsum(x, x: i, j -> i j))
"""
MADE = "the first NaN is made by"


@pytest.fixture(scope="module")
def model():
    return shapescript.compile(SOURCE, nan_checks=True)


def message(function, *arguments):
    with pytest.raises(FloatingPointError) as caught:
        function(*arguments)
    return str(caught.value)


def test_in_a_fused_chain(model):
    x, w = torch.full((3, 2), 4.0), torch.eye(2)
    torch.testing.assert_close(model.chain(x, w), torch.full((3, 2), 0.5))
    x[0, 0], x[2, 1] = 0.75, 0.25  # The square root fails at an earlier element, but the logarithm comes first.
    assert message(model.chain, x, w) == f"model.ss:3:9: {MADE} `log` of -0.5, at [batch=2, h=1]"


@pytest.mark.parametrize("kind", ["native", "cuda-interpreter"])
def test_in_the_fifth_step_of_a_loop(kind):
    decay = shapescript.compile(SOURCE, nan_checks=True, backend=kind).decay
    found = message(decay, np.array([9, 4.5], "float32"))
    assert found == f"model.ss:9:21: {MADE} `sqrt` of -0.5, at [n=1], in step 4 of the loop at model.ss:7"


def test_what_is_discarded_or_passed_in_is_no_error(model):
    x = torch.tensor([1.0, -1])
    assert model.guarded(x) == 1 and model.masked(x).tolist() == [0] and model.asked(x).tolist() == [0, 0]
    assert model.decay(torch.tensor([torch.nan])).isnan()


def test_in_a_gradient(model):
    x = torch.tensor([1.0, -4], requires_grad=True)
    wanted = f"model.ss:12:45: {MADE} `sqrt` of -4.0, at [n=1]"
    assert message(model.guarded(x).backward) == f"{wanted}, in the backward pass"
    found = message(model.slope, torch.tensor([1.0, 0]))
    assert (
        found == f"model.ss:12:45: {MADE} `div` of 0.0 and 0.0, at [n=1], called at model.ss:15, in the backward pass"
    )


def test_under_detect_anomaly_a_gradient_names_the_forward_step():
    lengths, x = shapescript.compile(SOURCE).lengths, torch.ones(5, 2)
    x[1] = 0
    lengths(x.requires_grad_()).backward()
    assert x.grad[1].isnan().all()
    with warnings.catch_warnings(action="ignore"), torch.autograd.detect_anomaly():
        found = message(lengths(x).backward)
    assert found.startswith("model.ss:22:") and "`mul` of inf and 0.0, at [d=0]" in found
    assert found.endswith(", in step 1 of the loop at model.ss:21, in the backward pass")


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_detect_anomaly_checks_a_call_that_has_run_before_and_then_lets_go():
    best, x = shapescript.compile(SOURCE).best, torch.tensor([1.0, -1])
    assert best(x) == 1
    with torch.autograd.detect_anomaly():
        assert message(best, x) == f"model.ss:17:35: {MADE} `log` of -1.0, at [n=1]"
    assert best(x) == 1


def test_a_sum_shows_the_range_of_its_terms(model):
    a = torch.tensor([[1, 2], [torch.inf, -torch.inf]])
    wanted = f"{MADE} a sum of products of values in [-inf, inf] and 1.0, at [m=1, n=0]"
    assert message(pickle.loads(pickle.dumps(model.product)), a, torch.ones(2, 3)).endswith(wanted)


def test_axes_of_one_size_have_the_source_s_names(model):
    assert message(model.pairs, torch.tensor([1.0, -1])).endswith("`sqrt` of -1.0, at [i=0, j=1]")


def test_a_mut_argument_a_scan_and_a_number(model):
    into, ids, x = torch.zeros(4), torch.tensor([3, 1]), torch.tensor([torch.inf, -torch.inf])
    assert message(model.scatter, into, ids, x, 1.0).endswith("a sum of values in [-inf, inf], at [k=1]")
    assert message(model.scatter, into, ids, torch.ones(2), 0.0) == f"model.ss:26:30: {MADE} `div` of 0.0 and 0.0"


def test_it_needs_code_that_it_can_compile():
    with pytest.raises(ValueError, match="torch backend"):
        shapescript.compile(SOURCE, backend="torch", nan_checks=True)
    with pytest.raises(ValueError, match="is already compiled, so `nan_checks` needs"):
        shapescript.load("model.ssx", nan_checks=True)
