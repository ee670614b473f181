"""The SPD primitives of every back end against float64 references."""

import pytest
import torch

from geoattack.kernels.dispatch import select
from tests.support import SPD_SETS, airm_distance, random_spd, real_set, relative_error, with_spectrum

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
each_size = pytest.mark.parametrize("n", [1, 2, 3, 8, 13, 22, 33, 64, 130])
SCALES = torch.tensor([1e-30, 1e-12, 1.0, 1e12], dtype=torch.float64)[:, None, None]


@pytest.fixture
def run(device):
    """Calls a primitive on the forced back end, and checks that it leaves its arguments alone."""

    def call(name, *args, **options):
        moved = [a.to(device) for a in args]
        before = [a.clone() for a in moved]
        out = getattr(select("spd", moved[0], args[0].shape[-1]), name)(*moved, **options)
        torch.testing.assert_close(moved, before, rtol=0, atol=0, equal_nan=True)
        results = out if isinstance(out, tuple) else (out,)
        assert all((t.dtype, t.device) == (moved[0].dtype, moved[0].device) for t in results)
        return tuple(t.cpu() for t in out) if isinstance(out, tuple) else out.cpu()

    return call


@pytest.fixture
def interpreted(backend, device):
    return backend == "triton" and device == "cpu"


@pytest.fixture
def batch(backend, interpreted, n, dtype):
    """A batch size that fills no whole number of SIMD vectors or programs."""
    if backend == "triton" and n > 64:
        pytest.skip("the Triton kernels stop at n = 64")
    if interpreted and n > 22 and (n, dtype) != (64, torch.float32):
        pytest.skip("too slow in Triton's interpreter")
    return 3 if interpreted or n > 64 else 37


def tolerance(x):
    """Rounding error that a backward-stable method may make on matrices like x."""
    return torch.finfo(x.dtype).eps * (16 + 2 * x.shape[-1])


def matrix_function(x, f):
    values, vectors = torch.linalg.eigh(x.double())
    return vectors * f(values)[:, None, :] @ vectors.mT


def gram(root):
    return root.double().mT @ root.double()


def assert_decomposes(x, values, vectors):
    bound, identity = tolerance(x), torch.eye(x.shape[-1]).expand(x.shape)
    x, values, vectors = x.double(), values.double(), vectors.double()
    assert (values.diff() >= 0).all()
    assert relative_error(values, torch.linalg.eigvalsh(x)) < bound
    assert relative_error(gram(vectors), identity) < bound
    residual = (x @ vectors - vectors * values[:, None, :]).abs().amax((1, 2))
    assert (residual <= bound * values.abs().amax(1)).all()


def hard_matrices(n):
    noise = torch.randn(n, n, dtype=torch.float64)
    ramp = torch.arange(n, dtype=torch.float64)
    grades = torch.logspace(0, -8, n, dtype=torch.float64)
    beside_diagonal = torch.diag(ramp[1:] * 0 + 1, 1) + torch.diag(ramp[1:] * 0 + 1, -1)
    spectra = [ramp * 0 + 3, ramp % 2 + 1, 1 + 1e-6 * ramp, ramp % 2, ramp % 2 * 2 - 1, -1 - ramp, grades, grades**4]
    return torch.stack(
        [
            *with_spectrum(torch.stack(spectra)),
            noise * 0,
            noise * 0 + 1,
            noise * 0 - 1,
            noise + noise.T,
            torch.eye(n),
            torch.diag(noise[0]),
            beside_diagonal,
            beside_diagonal + torch.diag((ramp - n // 2).abs()),  # Wilkinson's, with eigenvalues in close pairs
            random_spd(n=n) * (grades[:, None] * grades),
        ]
    )


@each_dtype
@each_size
def test_eigh_of_repeated_singular_indefinite_and_graded_matrices(run, batch, n, dtype):
    x = torch.cat([hard_matrices(n), random_spd(batch, n=n)]).to(dtype)
    assert_decomposes(x, *run("eigh", x))


@each_dtype
@pytest.mark.parametrize("n", [1, 5, 22])
def test_eigvalsh(run, n, dtype):
    x = hard_matrices(n).to(dtype)
    assert relative_error(run("eigvalsh", x), torch.linalg.eigvalsh(x.double())) < tolerance(x)


@each_dtype
@pytest.mark.parametrize("name", SPD_SETS)
def test_eigh_of_real_covariances(run, interpreted, name, dtype):
    x = real_set(name)["x"].to(dtype)
    x = x[::12] if interpreted else x
    values, vectors = run("eigh", x)
    assert_decomposes(x, values, vectors)
    if dtype == torch.float32:
        exact, lapack = torch.linalg.eigvalsh(x.double()), torch.linalg.eigh(x).eigenvalues
        assert relative_error(values, exact) <= 2 * relative_error(lapack, exact)
        assert (values / exact - 1).abs().amax(1).mean() <= 2 * (lapack / exact - 1).abs().amax(1).mean()


@each_dtype
def test_eigh_works_in_any_unit(run, dtype):
    x = (torch.cat([random_spd(1, n=7), with_spectrum([[-2, -1, 0, 0, 1, 1, 5]])])[:, None] * SCALES).flatten(0, 1)
    assert_decomposes(x.to(dtype), *run("eigh", x.to(dtype), max_skew=1e-4))


def test_eigh_reads_only_the_lower_triangle(run):
    x = random_spd(3, n=5)
    assert_decomposes(x, *run("eigh", x + torch.full((5, 5), torch.nan).triu(1)))


@each_dtype
def test_max_skew_symmetrises_or_refuses(run, dtype):
    x = random_spd(4, n=5).to(dtype)
    x[:, 0, 3] += x.abs().amax((1, 2)) * torch.tensor([0.9e-2, 1.1e-2, -1.1e-2, torch.nan])
    values, vectors = run("eigh", x, max_skew=1e-2)
    assert_decomposes((x[:1] + x[:1].mT) / 2, values[:1], vectors[:1])
    assert values[1:].isnan().all() and vectors[1:].isnan().all()
    assert torch.equal(run("eigvalsh", x, max_skew=1e-2).isnan(), values.isnan())


@each_dtype
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_matrix_that_is_not_finite_gives_nan_and_spares_its_neighbours(run, poison, dtype):
    x = random_spd(19, n=6).to(dtype)
    clean = run("eigh", x)
    x[1, 4, 2] = x[17, 0, 0] = poison
    good = x.isfinite().all((1, 2))
    for result, expected in zip(run("eigh", x), clean, strict=True):
        assert result[~good].isnan().all()
        assert torch.equal(result[good], expected[good])


@pytest.mark.parametrize("n", [8, 22])
def test_a_decomposition_does_not_depend_on_harder_neighbours(run, n):
    x = torch.cat([random_spd(1, n=n), hard_matrices(n)]).float()
    for alone, together in zip(run("eigh", x[:1]), run("eigh", x), strict=True):
        assert torch.equal(alone, together[:1])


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


def projected(s, radius):
    logs = matrix_function(s, torch.log)
    return matrix_function(logs * (radius.double() / logs.norm(dim=(1, 2))).clamp(max=1)[:, None, None], torch.exp)


@each_dtype
@each_size
def test_project(run, batch, n, dtype):
    s = random_spd(batch, n=n, condition=4).to(dtype)
    radius = torch.linspace(0, 1.5 * n**0.5, batch, dtype=dtype)  # from the centre itself to beyond every s
    assert relative_error(gram(run("project", s.tril(), radius)), projected(s, radius)) < tolerance(s)


@each_dtype
def test_project_raises_eigenvalues_that_rounding_has_lost(run, dtype):
    s = torch.tensor([[4, 0, 1], [4, -1e-20, 1]], dtype=dtype).diag_embed()
    expected = torch.tensor([4 * torch.finfo(dtype).eps, 1, 4], dtype=torch.float64)
    values = torch.linalg.svdvals(run("project", s, s.new_full((2,), torch.inf)).double()).flip(1) ** 2
    assert (values / expected - 1).abs().max() < 2 * tolerance(s)


def step_problem(batch, n, dtype):
    root = torch.linalg.cholesky(random_spd(batch, n=n, condition=2)).mT
    factor = torch.linalg.cholesky(random_spd(batch, n=n, condition=4)).mT
    size, radius = torch.linspace(0.05, 1.5, batch), torch.linspace(2, 0.1, batch) * n**0.5
    return [t.to(dtype) for t in (root, factor, torch.randn(batch, n, n), size, radius)]


def textbook_step(root, factor, gradient, size, radius):
    """The exponential map along X·G·X, then back along the geodesic to the centre, with symmetric square roots."""
    root, factor, gradient, size = (t.double() for t in (root, factor, gradient, size))
    half, center_half = matrix_function(gram(root @ factor), torch.sqrt), matrix_function(gram(factor), torch.sqrt)
    tangent = half @ (gradient + gradient.mT) @ half
    moved = half @ matrix_function(tangent * (size / tangent.norm(dim=(1, 2)))[:, None, None], torch.exp) @ half
    whiten = torch.linalg.inv(center_half)
    return center_half @ projected(whiten @ moved @ whiten, radius) @ center_half


@each_dtype
@each_size
def test_rpgd_step(run, batch, n, dtype):
    problem = step_problem(batch, n, dtype)
    root, point = run("rpgd_step", *problem)
    assert torch.equal(point, point.mT)
    assert relative_error(point, textbook_step(*problem)) < 4 * tolerance(point)  # the reference has five eigh calls
    assert relative_error(point, gram(root.double() @ problem[1].double())) < tolerance(point)


def test_rpgd_step_goes_the_length_asked_for(run):
    root, factor, gradient, _, _ = step_problem(6, 5, torch.float64)
    size = torch.tensor([0, 1e-3, 0.125, 0.5, 3, 8], dtype=torch.float64)
    _, point = run("rpgd_step", root, factor, gradient, size, size + torch.inf)
    assert (airm_distance(gram(root @ factor), point) - size).abs().max() < 1e-10


@pytest.mark.parametrize("name", SPD_SETS)
def test_rpgd_step_on_real_covariances(run, name):
    factor = torch.linalg.cholesky(real_set(name)["x"][::60].double()).mT.float()
    batch, n = factor.shape[:2]
    root, _, gradient, size, _ = step_problem(batch, n, torch.float32)
    problem = root, factor, gradient, size, torch.full((batch,), 0.5)
    root, point = run("rpgd_step", *problem)
    assert relative_error(point, textbook_step(*problem)) < tolerance(point)
    assert (airm_distance(torch.eye(n), gram(root)) - 0.5).abs().max() < tolerance(point)


@each_dtype
def test_rpgd_step_works_in_any_unit(run, dtype):
    root, factor, gradient, size, radius = step_problem(4, 6, dtype)
    for gradient_scales in (1 / SCALES, SCALES.flip(0)):
        problem = root, (factor * SCALES.sqrt()).to(dtype), (gradient * gradient_scales).to(dtype), size, radius
        assert relative_error(run("rpgd_step", *problem)[1], textbook_step(*problem)) < 4 * tolerance(root)


@each_dtype
def test_rpgd_step_stays_put_without_a_usable_gradient(run, dtype):
    root, factor, gradient, size, radius = step_problem(4, 6, dtype)
    radius += 10
    clean = run("rpgd_step", root, factor, gradient, size, radius)[1]
    gradient[0], gradient[1, 2, 3], gradient[2, 0, 0] = 0, torch.nan, torch.inf
    point = run("rpgd_step", root, factor, gradient, size, radius)[1]
    assert relative_error(point[:3], gram(root @ factor)[:3]) < tolerance(point)
    assert torch.equal(point[3], clean[3])


@each_dtype
def test_rpgd_step_stays_in_the_range_of_a_singular_centre(run, dtype):
    _, factor, gradient, size, radius = step_problem(4, 6, dtype)
    basis = torch.linalg.qr(torch.randn(6, 4, dtype=torch.float64)).Q
    inner, identity = factor[:, :4, :4].double(), torch.eye(6, dtype=dtype).expand(4, 6, 6)
    factor = torch.nn.functional.pad(inner @ basis.T, (0, 0, 0, 2)).to(dtype)
    expected = textbook_step(identity[:, :4, :4], inner, basis.T @ gradient.double() @ basis, size, radius)
    point = run("rpgd_step", identity, factor, gradient, size, radius)[1]
    assert relative_error(point, basis @ expected @ basis.T) < 4 * tolerance(point)


def every_call(batch):
    root, factor, gradient, size, radius = step_problem(batch, 5, torch.float64)
    values, vectors = torch.linalg.eigh(gram(factor))
    return {
        "eigh": [gram(factor)],
        "eigvalsh": [gram(factor)],
        "compose": [vectors, values],
        "compose_backward": [vectors, values, values.log(), 1 / values, gradient],
        "project": [gram(factor), radius],
        "rpgd_step": [root, factor, gradient, size, radius],
    }


each_primitive = pytest.mark.parametrize("name", list(every_call(1)))


@each_primitive
def test_strides_do_not_matter(run, name):
    args = every_call(5)[name]
    spread = [torch.stack([t, t + torch.nan], -1)[..., 0] for t in args]
    by_columns = [t.mT.contiguous().mT if t.ndim > 1 else t for t in args]
    expected = run(name, *(t.contiguous() for t in args))
    for strided in (spread, by_columns):
        torch.testing.assert_close(run(name, *strided), expected, rtol=0, atol=1e-12)


@each_primitive
def test_a_nan_stays_in_its_matrix(run, name):
    args = every_call(5)[name]
    clean = run(name, *args)
    args[0][0, 3, 1] = torch.nan
    out = run(name, *args)
    for result, expected in zip(*(r if isinstance(r, tuple) else (r,) for r in (out, clean)), strict=True):
        assert result[0].isnan().any()
        assert torch.equal(result[1:], expected[1:])


@each_primitive
def test_empty_batch(run, name):
    out = run(name, *every_call(0)[name])
    shapes = {"eigh": [(0, 5), (0, 5, 5)], "eigvalsh": [(0, 5)], "rpgd_step": [(0, 5, 5)] * 2}.get(name, [(0, 5, 5)])
    assert [t.shape for t in (out if isinstance(out, tuple) else (out,))] == shapes


@pytest.mark.parametrize(("n", "k"), [(1, 1), (5, 9), (22, 7), (33, 33)])
@each_dtype
def test_congruence(run, n, k, dtype):
    x, w = torch.randn(5, n, n, dtype=dtype), torch.randn(k, n, dtype=dtype).T
    assert relative_error(run("congruence", x.mT, w), w.T.double() @ x.mT.double() @ w.double()) < tolerance(x)
