import numpy as np
import pytest
import scipy.linalg
import torch
from torch.autograd import gradcheck, gradgradcheck

import geoattack as ga
from tests.support import SPD_SETS, airm_distance, random_spd, real_set, relative_error, with_spectrum

FUNCTIONS = {
    "logm": (ga.spd.logm, scipy.linalg.logm),
    "expm": (ga.spd.expm, scipy.linalg.expm),
    "sqrtm": (ga.spd.sqrtm, scipy.linalg.sqrtm),
    "invsqrtm": (ga.spd.invsqrtm, lambda x: np.linalg.inv(scipy.linalg.sqrtm(x))),
    "powm": (lambda x: ga.spd.powm(x, 0.3), lambda x: scipy.linalg.fractional_matrix_power(x, 0.3)),
}
SPECTRA = [[1.0, 1, 1, 1, 1], [0.5, 0.5, 2, 2, 3], [1, 1 + 1e-9, 2, 2 + 1e-6, 2 + 1e-4], [0.01, 0.1, 1, 2, 4]]
cpu_backends = pytest.mark.parametrize("backend", ["torch", "native"], indirect=True)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
def test_values_and_gradients_match_scipy_also_at_repeated_eigenvalues(device, name, dtype, tolerance):
    ours, reference = FUNCTIONS[name]
    x, g = with_spectrum(SPECTRA).to(dtype), ga.spd.symmetric(torch.randn(4, 5, 5)).to(dtype)
    # f([[x, g], [0, x]]) holds f(x) on its diagonal and the derivative along g in its corner.
    blocks = torch.cat([torch.cat([x, g], 2), torch.cat([0 * x, x], 2)], 1).double().numpy()
    expected = torch.tensor(np.stack([reference(block).real for block in blocks]))
    leaf = x.to(device).mT.requires_grad_()
    result = ours(leaf)
    assert result.dtype == dtype and torch.equal(result, result.mT)
    assert (result.cpu() - expected[:, :5, :5]).abs().max() < tolerance * expected[:, :5, :5].abs().max()
    assert relative_error(torch.autograd.grad(result, leaf, g.to(device))[0], expected[:, :5, 5:]) < tolerance


@cpu_backends
def test_gradients_of_every_function(backend):
    a, b = (with_spectrum(SPECTRA[:2]).requires_grad_() for _ in "ab")
    c, p = random_spd(n=5).requires_grad_(), torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    for function, inputs in [
        (ga.spd.dist, (a, c)),
        (ga.spd.logmap, (a, b)),
        (ga.spd.logmap, (a, a.detach().clone().requires_grad_())),
        (ga.spd.expmap, (c, b)),
        (ga.spd.egrad2rgrad, (a, c)),
        (ga.spd.powm, (b, p)),
        (ga.spd.project, (a, c, p)),
        (lambda p: ga.spd.project(a.detach(), c.detach(), p), (p,)),
        (lambda x: ga.spd.logmap(x, b.detach()), (c,)),
        (lambda x: ga.spd.eigh(ga.spd.symmetric(x)).eigenvectors.square(), (c,)),
        (lambda x: ga.spd.eigvalsh(ga.spd.symmetric(x)), (c,)),
    ]:
        assert gradcheck(function, inputs, fast_mode=True)
    assert gradgradcheck(ga.spd.logm, (c,), fast_mode=True)
    assert gradgradcheck(ga.spd.dist, (c, b), fast_mode=True)
    for function in (ga.spd.logmap, ga.spd.expmap, ga.spd.egrad2rgrad):
        assert gradgradcheck(function, (c, b), fast_mode=True)
    assert gradgradcheck(ga.spd.project, (c, b, p), fast_mode=True)
    assert gradgradcheck(lambda x: ga.spd.eigh(ga.spd.symmetric(x)).eigenvectors.square(), (c,), fast_mode=True)
    assert not torch.autograd.grad(ga.spd.dist(c, c.detach()), c)[0].any()


def test_eigh_reads_one_triangle_and_keeps_leading_axes(device):
    x = torch.randn(2, 3, 5, 5, device=device)
    for uplo in "LU":
        result = ga.spd.eigh(x, uplo)
        torch.testing.assert_close(result.eigenvalues, torch.linalg.eigvalsh(x, uplo))
        assert result.eigenvectors.shape == x.shape
        rebuilt = result.eigenvectors * result.eigenvalues[..., None, :] @ result.eigenvectors.mT
        torch.testing.assert_close(
            rebuilt.tril() if uplo == "L" else rebuilt.triu(), x.tril() if uplo == "L" else x.triu()
        )
        torch.testing.assert_close(ga.spd.eigvalsh(x[1, 2], uplo), result.eigenvalues[1, 2])
    leaf = x.requires_grad_()
    torch.testing.assert_close(
        *(torch.autograd.grad(f(leaf).exp().sum(), leaf) for f in (ga.spd.eigvalsh, torch.linalg.eigvalsh)),
        rtol=1e-3,
        atol=1e-3,
    )
    assert ga.spd.eigh(x[:0]).eigenvalues.shape == (0, 3, 5)
    assert ga.spd.logm(x[:0]).shape == (0, 3, 5, 5)


@cpu_backends
@pytest.mark.parametrize("unit", [1e-30, 1, 1e12])
def test_geodesic_identities_in_any_unit(backend, unit):
    a, b = unit * random_spd(3, 1, n=7), unit * random_spd(4, n=7)
    distance = ga.spd.dist(a, b)
    torch.testing.assert_close(distance, airm_distance(a, b))
    torch.testing.assert_close(ga.spd.dist(b.float(), a.float()), distance.float())
    torch.testing.assert_close(ga.spd.expmap(a, ga.spd.logmap(a, b)) / unit, b.expand(3, 4, 7, 7) / unit)
    assert relative_error(ga.spd.expm(ga.spd.logm(b.float())), b) < 1e-4
    assert relative_error(ga.spd.egrad2rgrad(b, b.inverse()), b) < 1e-12


@cpu_backends
@pytest.mark.parametrize("shapes", [((), ()), ((), (2,)), ((3,), (1, 1)), ((3, 1), (2,)), ((1,), (0,))], ids=str)
@pytest.mark.parametrize("name", ["dist", "expmap", "logmap", "egrad2rgrad", "project"])
def test_two_points_broadcast_and_promote(backend, name, shapes):
    function = (lambda *pair: ga.spd.project(*pair, 0.5)) if name == "project" else getattr(ga.spd, name)
    leaves = [random_spd(*shapes[0], n=3, condition=4).float(), random_spd(*shapes[1], n=3, condition=4)]
    leaves = [t.requires_grad_() for t in leaves]
    wide = torch.broadcast_tensors(*leaves)
    result, expected = function(*leaves), function(*(t.double().reshape(-1, 3, 3) for t in wide))
    torch.testing.assert_close(result, expected.view(wide[0].shape[:-2] + expected.shape[1:]))
    torch.testing.assert_close(*(torch.autograd.grad(t.square().sum(), leaves) for t in (result, expected)))


def test_project_moves_along_the_geodesic(device):
    center, x = random_spd(n=4).to(device), random_spd(3, n=4).to(device)
    eps = torch.tensor([0.5, 100, 0], dtype=torch.float64, device=device)
    for point in (x, x.clone().requires_grad_()):
        projected = ga.spd.project(center, point, eps)
        assert torch.equal(projected[1], x[1])
        torch.testing.assert_close(airm_distance(center, projected), eps.minimum(airm_distance(center, x)))
        torch.testing.assert_close(airm_distance(projected, x), (airm_distance(center, x) - eps).clamp(min=0))


@cpu_backends
@pytest.mark.parametrize("name", SPD_SETS)
def test_real_distances_match_pyriemann(backend, name):
    peer = pytest.importorskip("pyriemann.geometry.distance")
    x = real_set(name)["x"][:20]
    expected = [
        peer.distance_riemann(a, b) for a, b in zip(*x.double().numpy().reshape(2, 10, *x.shape[1:]), strict=True)
    ]
    torch.testing.assert_close(ga.spd.dist(x[:10], x[10:]), torch.tensor(np.array(expected)).float())


@cpu_backends
def test_bad_matrices_are_named_and_nan_stays_put(backend):
    good = random_spd(3, n=4)
    indefinite, skewed, broken = good.clone(), good.clone(), good.clone()
    indefinite[1, 0, 0], skewed[2, 0, 1], broken[1, 2, 2] = -5, 1000, torch.nan
    for function in (
        ga.spd.logm,
        ga.spd.sqrtm,
        ga.spd.invsqrtm,
        lambda x: ga.spd.dist(x, good[0]),
        lambda x: ga.spd.dist(good[0], x),
        lambda x: ga.spd.logmap(good, x),
        lambda x: ga.spd.expmap(x, -good),
        lambda x: ga.spd.project(good, x, 0.1),
    ):
        with pytest.raises(ValueError, match=r"\[1\] is not positive definite"):
            function(indefinite)
        with pytest.raises(ValueError, match=r"\[2\] is not symmetric"):
            function(skewed)
        with pytest.raises(ValueError, match="square"):
            function(good[..., :3])
        assert function(broken)[1].isnan().all()
        torch.testing.assert_close(function(broken)[::2], function(good)[::2])
    singular = with_spectrum([0, 0, 1.0, 4]).float()
    torch.testing.assert_close(ga.spd.sqrtm(singular) @ ga.spd.sqrtm(singular), singular)


def test_autocast_changes_nothing(device):
    x = random_spd(3, n=5).float().to(device)
    with torch.autocast(device, torch.bfloat16):
        mixed = ga.spd.logm(x)
    assert torch.equal(mixed, ga.spd.logm(x))
