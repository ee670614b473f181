"""Matrix functions, pencils and products, and their gradients, against float64."""

import pytest
import torch

from geoattack.kernels.dispatch import select
from geoattack.kernels.spectra import Elementary, Spectral
from tests.kernels.spd.shared import (
    SCALES,
    SKEWS,
    each_dtype,
    each_size,
    matrix_function,
    tolerance,
)
from tests.support import random_spd, relative_error, with_spectrum


@each_dtype
@each_size
def test_compose(run, batch, n, dtype):
    vectors = torch.linalg.eigh(random_spd(batch, n=n)).eigenvectors.to(dtype)
    mapped = torch.randn(batch, n, dtype=torch.float64)
    out = run("compose", vectors, mapped)
    assert torch.equal(out, out.mT)
    assert relative_error(out, vectors.double() @ mapped.diag_embed() @ vectors.double().mT) < tolerance(out)


@each_dtype
@each_size
def test_compose_backward_is_the_gradient_of_matrix_exp(run, batch, n, dtype):
    spectra = torch.randn(batch, n, dtype=torch.float64)
    spectra[0], spectra[1] = spectra[0].round(), spectra[1].round() + 1e-9 * spectra[2]  # repeated, and nearly so
    x = with_spectrum(spectra).requires_grad_()
    gradient = torch.randn(batch, n, n, dtype=dtype)
    (expected,) = torch.autograd.grad(torch.linalg.matrix_exp((x + x.mT) / 2), x, gradient.double())
    values, vectors = torch.linalg.eigh(x.detach())
    out = run("compose_backward", vectors.to(dtype), values, values.exp(), values.exp(), gradient)
    assert relative_error(out, expected) < max(tolerance(out), 1e-10)  # a quotient over a gap of 1e-5 errs by 1e-11


@each_dtype
def test_compose_backward_works_in_any_unit_and_beside_an_outlier(run, dtype):
    values = torch.tensor([1e-6, 2e-6, 2e-6, 1, 1e3], dtype=torch.float64) * SCALES[:, 0]
    ones = torch.ones(4, 5, 5, dtype=dtype)
    roots = values.sqrt()
    out = run("compose_backward", ones[:, 0].diag_embed(), values, roots, 0.5 / roots, ones)
    assert (out * (roots[:, :, None] + roots[:, None, :]) - 1).abs().max() < tolerance(out)


@each_dtype
@each_size
def test_eigh_backward_is_torchs(run, batch, n, dtype):
    x = with_spectrum(torch.arange(n) + torch.rand(batch, n) / 2).requires_grad_()
    values, vectors = torch.linalg.eigh(x)
    d_values, d_vectors = torch.randn(batch, n, dtype=dtype), torch.randn(batch, n, n, dtype=dtype)
    (expected,) = torch.autograd.grad((values, vectors), x, (d_values.double(), d_vectors.double()))
    out = run("eigh_backward", vectors.detach().to(dtype), values.detach().to(dtype), d_vectors, d_values)
    assert relative_error(out, (expected + expected.mT) / 2) < 2 * tolerance(out)


@each_dtype
@pytest.mark.parametrize(
    ("function", "defined"),
    [
        (Elementary("exp"), 4),
        *((Elementary("power", p), 3) for p in (0, 0.3, 0.5)),
        *((f, 1) for f in (Elementary("log"), Elementary("power", -0.5), Elementary("power", -2))),
    ],
    ids=str,
)
def test_matrix_function_within_and_beyond_its_domain(run, function, defined, dtype):
    edges = torch.tensor([[0, 1, 2], [-1e-4, 1, 2], [-3e-4, 1, 2]]).diag_embed()
    x = torch.cat([random_spd(1, n=3, condition=3), edges]).to(dtype)
    (out,) = run("matrix_function", x, function=function, max_skew=1e-4)
    scalar = {"exp": torch.exp, "log": torch.log}.get(function.kind, lambda v: v.relu() ** function.p)
    assert relative_error(out[:defined], matrix_function(x[:defined], scalar)) < tolerance(x)
    assert out[defined:].isnan().all()


@each_dtype
@pytest.mark.parametrize(("order", "n"), [(1, 1), (5, 9), (22, 7), (13, 13)])
@pytest.mark.parametrize(
    ("function", "scalar"),
    [
        (Elementary("log", floor=0.5), lambda v: v.clamp(min=0.5).log()),
        (Elementary("power", 1.0, 0.5), lambda v: v.clamp(min=0.5)),
        (Elementary("power", 0.3, 0.5), lambda v: v.clamp(min=0.5) ** 0.3),
        (Elementary("exp"), torch.exp),
        (Spectral(torch.sin, torch.cos), torch.sin),
    ],
    ids=["log", "rectified", "power", "exp", "any"],
)
def test_a_function_of_a_congruence_and_its_gradient(device, function, scalar, order, n, dtype):
    x, gradient = torch.randn(5, order, order).to(dtype), torch.randn(5, n, n).to(dtype)
    x, w = x + torch.eye(order), (torch.randn(n, order).T / max(order, n) ** 0.5).to(dtype)
    kernels, weight = select("spd", x.to(device), n), w.to(device)
    out, *solved = kernels.matrix_function(x.to(device), function, torch.inf, weight, keep=True)
    assert torch.equal(out, kernels.matrix_function(x.to(device), function, torch.inf, weight)[0])

    def plain(x):
        return matrix_function(w.T.double() @ (x + x.mT) @ w.double() / 2, scalar)

    assert (out.cpu() - plain(x.double())).abs().max() < 4 * tolerance(x) * max(1, out.abs().max())
    direction = torch.randn_like(x).double()
    change = (plain(x.double() + 1e-6 * direction) - plain(x.double() - 1e-6 * direction)) / 2e-6
    d_x = kernels.compose_backward(*solved, gradient.to(device), weight).cpu()
    limit = 1e-4 if dtype == torch.float32 else 1e-6
    torch.testing.assert_close((d_x * direction).sum((1, 2)), (change * gradient).sum((1, 2)), rtol=limit, atol=limit)


@each_dtype
@each_size
def test_pencil(run, interpreted, batch, n, dtype):
    if interpreted and n > 13:
        pytest.skip("too slow in Triton's interpreter")
    base, x = random_spd(batch, n=n, condition=4).to(dtype), torch.randn(batch, n, n, dtype=dtype)
    x = x + x.mT
    for pair in [(base, x), (base[:1], x), (base, x[:1])]:
        values, frames, duals = run("pencil", *pair, **SKEWS)
        expected_base, expected_x = torch.broadcast_tensors(*pair)
        assert (values.diff() >= 0).all()
        assert relative_error(frames @ frames.mT, expected_base) < tolerance(values)
        assert relative_error(frames * values[:, None, :] @ frames.mT, expected_x) < 2 * tolerance(values)
        assert relative_error(frames.mT @ duals, torch.eye(n).expand(batch, n, n)) < tolerance(values)
    alone, *others = run("pencil", *pair, frames=False, duals=False, **SKEWS)
    assert others == [None, None] and relative_error(alone, values) < tolerance(values)


@each_dtype
def test_pencil_refuses_each_bad_pair_alone_and_knows_equal_matrices(run, dtype):
    base, x = random_spd(2, 11, n=6).to(dtype)
    clean = run("pencil", base, x, **SKEWS)
    base[0, 5, 5], base[1, 0, 5], base[2, 1, 1], base[3, 4, 1] = -1, torch.nan, torch.inf, base[3, 4, 1] + 0.1
    x[4, 0, 5], x[5, 2, 2], x[6, 1, 4] = torch.nan, -torch.inf, x[6, 1, 4] + 2
    x[0], x[7], x[8, 1, 4] = base[0], base[7], x[8, 1, 4] + 0.1
    results = run("pencil", base, x, **SKEWS)
    assert (results[0][7] == 1).all()
    for result, expected in zip(results, clean, strict=True):
        assert result[:7].isnan().all() and result[7:].isfinite().all()
        assert torch.equal(result[9:], expected[9:])


@pytest.mark.parametrize("n", [1, 3, 8, 22])
def test_pencil_backward_is_the_gradient_of_the_exponential_map(run, n):
    base, x, gradient = random_spd(5, n=n, condition=4), *torch.randn(2, 5, n, n, dtype=torch.float64) / n
    x = torch.cat([(x + x.mT)[1:], 0.3 * base[4:]])  # the last has a single eigenvalue
    leaves = [t.clone().requires_grad_() for t in (base, x)]
    end = leaves[0] @ torch.linalg.matrix_exp(torch.linalg.solve(*leaves))
    expected = torch.autograd.grad(end + end.mT, leaves, gradient / 2)
    factor = torch.linalg.cholesky(base)
    values, vectors = torch.linalg.eigh(factor.inverse() @ x @ factor.inverse().mT)
    problem = factor @ vectors, factor.inverse().mT @ vectors, values, values.exp(), values.exp(), gradient
    results = run("pencil_backward", *problem)
    for result, full in zip(results, expected, strict=True):
        assert relative_error(result, (full + full.mT) / 2) < 1e-10
    torch.testing.assert_close(run("pencil_backward", *problem, wanted=(False, True)), (None, results[1]))
    torch.testing.assert_close(run("pencil_backward", *problem, wanted=(True, False)), (results[0], None))


@each_dtype
@each_size
def test_sandwich_and_its_backward(run, batch, n, dtype):
    f, x, gradient = torch.randn(3, batch, n, n, dtype=dtype)
    leaves = [t.double().clone().requires_grad_() for t in (f, x)]
    expected = leaves[0] @ (leaves[1] + leaves[1].mT) @ leaves[0].mT / 2
    out, results = run("sandwich", f, x), run("sandwich_backward", f, x, gradient)
    assert torch.equal(out, out.mT) and relative_error(out, expected) < tolerance(x)
    for result, wanted in zip(results, torch.autograd.grad(expected, leaves, gradient.double()), strict=True):
        assert relative_error(result, wanted) < tolerance(x)
    torch.testing.assert_close(run("sandwich_backward", f, x, gradient, wanted=(False, True)), (None, results[1]))
    torch.testing.assert_close(run("sandwich_backward", f, x, gradient, wanted=(True, False)), (results[0], None))


@pytest.mark.parametrize(("n", "k"), [(1, 1), (5, 9), (22, 7), (33, 33)])
@each_dtype
def test_congruence(run, n, k, dtype):
    x, w = torch.randn(5, n, n, dtype=dtype), torch.randn(k, n, dtype=dtype).T
    assert relative_error(run("congruence", x.mT, w), w.T.double() @ x.mT.double() @ w.double()) < tolerance(x)
