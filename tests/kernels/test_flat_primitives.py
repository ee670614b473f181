"""The flat steps of every back end against their definitions in float64."""

import pytest
import torch

from geoattack.kernels.dispatch import select
from tests.support import relative_error

DTYPES = [torch.float32, torch.float64]
WIDTHS = [1, 3, 64, 1000, 4099]
INF = float("inf")


@pytest.fixture
def run(device):
    """Calls a primitive on the forced back end, and checks that it leaves its arguments alone."""

    def call(name, *args):
        moved = [a.to(device) if torch.is_tensor(a) else a for a in args]
        tensors = [a for a in moved if torch.is_tensor(a)]
        before = [t.clone() for t in tensors]
        out = getattr(select("flat", moved[0], args[0].shape[1]), name)(*moved)
        torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)
        assert (out.shape, out.dtype, out.device) == (moved[0].shape, moved[0].dtype, moved[0].device)
        return out.cpu()

    return call


def linf_problem(batch, width, dtype):
    x = torch.rand(batch, width, dtype=dtype)
    size, radius = torch.rand(2, batch, dtype=dtype).double() / 5
    return x, torch.randn_like(x), size, x + torch.randn_like(x) / 10, radius


def l2_problem(batch, width, dtype):
    """Radii run from 0 to well beyond the step, so some rows are projected and some are not."""
    center = torch.rand(batch, width, dtype=dtype)
    x = center + torch.randn_like(center) / width**0.5
    size, radius = torch.rand(batch, dtype=dtype), torch.linspace(0, 4, batch, dtype=dtype)
    return x, torch.randn_like(x), size.double(), center, radius.double()


def l2_reference(x, gradient, size, center, radius, low=-INF, high=INF):
    x, gradient, size, center, radius = (t.double() for t in (x, gradient, size, center, radius))
    shift = x + size[:, None] * torch.nn.functional.normalize(gradient, eps=1e-300) - center
    return (center + shift * (radius / shift.norm(dim=1)).clamp(max=1)[:, None]).clamp(low, high)


def tolerance(dtype):
    return 8 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", WIDTHS)
def test_linf_step(run, width, dtype):
    x, gradient, size, center, radius = problem = linf_problem(7, width, dtype)
    moved, out = x + size.to(dtype)[:, None] * gradient.sign(), run("linf_step", *problem, -INF, INF)
    inside = (moved - center).abs() < radius[:, None] - tolerance(dtype)
    assert torch.equal(out[inside], moved[inside])
    assert (out - moved.double().clamp(center - radius[:, None], center + radius[:, None])).abs().max() < tolerance(
        dtype
    )
    assert torch.equal(run("linf_step", *problem, 0.1, 0.9), out.clamp(0.1, 0.9))


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16, torch.bfloat16])
def test_linf_corners_are_the_last_numbers_inside_the_ball(run, dtype):
    center = ((1 + torch.rand(6, 200)) * torch.randn(6, 200).sign()).to(dtype)  # so that differences are exact
    x, radius = center.to(torch.promote_types(dtype, torch.float32)), torch.logspace(-9, -0.5, 6).double()
    gradient = torch.randn_like(x)
    out = run("linf_step", x, gradient, radius + 1, center, radius, -INF, INF)
    beyond = out.to(dtype).nextafter((INF * gradient).to(dtype))
    assert torch.equal(out, out.to(dtype).to(x.dtype))
    assert ((out - x).abs() <= radius[:, None]).all() and ((beyond - x).abs() > radius[:, None]).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_linf_step_takes_the_sign_of_any_gradient(run, dtype):
    tiny = torch.finfo(dtype).tiny
    gradient = torch.tensor([[torch.nan, 0, -0.0, INF, -INF, tiny, -tiny]], dtype=dtype)
    x = torch.zeros_like(gradient)
    one = torch.ones(1).double()
    assert run("linf_step", x, gradient, one, x, INF * one, -INF, INF).tolist() == [[0, 0, 0, 1, -1, 1, -1]]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", WIDTHS)
def test_l2_step(run, width, dtype):
    problem = l2_problem(7, width, dtype)
    for bounds in [(-INF, INF), (0.1, 0.9)]:
        error = run("l2_step", *problem, *bounds) - l2_reference(*problem, *bounds)
        assert error.abs().max() < tolerance(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_l2_step_clips_to_the_bounds_in_the_precision_of_the_points(run, dtype):
    out = run("l2_step", *l2_problem(7, 64, dtype), 0.1, 0.9)
    assert torch.equal(torch.stack(out.aminmax()), torch.tensor([0.1, 0.9], dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [1e-30, 1e12, 1e30])
def test_l2_step_works_in_any_unit(run, scale, dtype):
    x, gradient, size, center, radius = l2_problem(7, 2500, dtype)
    gradient[:, :2100] *= 1e-3  # the largest entries come late in the row
    problem = x * scale, gradient / scale, size * scale, center * scale, radius * scale
    assert relative_error(run("l2_step", *problem, -INF, INF), l2_reference(*problem)) < tolerance(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_l2_step_with_gradients_that_are_zero_or_not_finite(run, dtype):
    gradient = torch.tensor([[0, 0, 0], [torch.nan] * 3, [torch.nan, 3, 4], [INF, -INF, 1]], dtype=dtype)
    x, ones = torch.zeros_like(gradient), torch.ones(4).double()
    expected = torch.tensor([[0, 0, 0], [0, 0, 0], [0, 0.6, 0.8], [0.5**0.5, -(0.5**0.5), 0]], dtype=dtype)
    assert (run("l2_step", x, gradient, ones, x, 2 * ones, -INF, INF) - expected).abs().max() < tolerance(dtype)


STEPS = [("linf_step", linf_problem, (0.0, 1.0)), ("l2_step", l2_problem, (0.0, 1.0))]


@pytest.mark.parametrize(("name", "problem", "bounds"), STEPS)
def test_strides_do_not_matter(run, name, problem, bounds):
    strided = [t[::2].T.contiguous().T if t.ndim == 2 else t[::2] for t in problem(10, 37, torch.float64)]
    strided[2] = strided[2][:1].expand(5)
    packed = [t.contiguous() for t in strided]
    assert relative_error(run(name, *strided, *bounds), run(name, *packed, *bounds)) < tolerance(torch.float64)


@pytest.mark.parametrize(("name", "problem", "bounds"), STEPS)
def test_a_nan_stays_in_its_row(run, name, problem, bounds):
    args = problem(70, 2050, torch.float32)
    clean = run(name, *args, *bounds)
    args[0][0, 3] = torch.nan
    out = run(name, *args, *bounds)
    assert out[0, 3].isnan()
    assert torch.equal(out[1:], clean[1:])
    assert relative_error(run(name, *(t[-1:] for t in args), *bounds), clean[-1:]) < tolerance(torch.float32)


@pytest.mark.parametrize(("name", "problem", "bounds"), STEPS)
def test_empty_batch(run, name, problem, bounds):
    assert run(name, *problem(0, 5, torch.float32), *bounds).shape == (0, 5)
