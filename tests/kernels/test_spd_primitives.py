"""The SPD primitives of every back end against float64 references."""

import pytest
import torch

from geoattack.kernels.dispatch import select
from geoattack.kernels.spectra import Elementary, Spectral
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
        dtype = torch.float64 if name == "pencil" else moved[0].dtype
        assert all(t is None or (t.dtype, t.device) == (dtype, moved[0].device) for t in results)
        return tuple(t if t is None else t.cpu() for t in out) if isinstance(out, tuple) else out.cpu()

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


def hard_tridiagonals(n):
    """Matrices whose halves share eigenvalues, exactly or nearly, or barely touch."""
    ramp, inner = torch.arange(n, dtype=torch.float64), torch.arange(1, n, dtype=torch.float64)
    ones, noise = torch.ones_like(inner), torch.randn(4, n, dtype=torch.float64)
    bands = [((ramp % 21 - 10).abs(), ones.where(inner % 21 > 0, glue)) for glue in (1e-3, 1e-8, 1e-14, 0)]
    bands += [(ramp * 0 + 1, noise[0, 1:] * size) for size in (1e-5, 1e-9, 1e-15)]
    bands += [(ramp * 0, (inner * (n - inner)).sqrt()), (ramp * 0 + 2, -ones), (ramp % 2, ones * 1e-7)]
    bands += [((8 * noise[1]).exp(), (8 * noise[2, 1:]).exp() * noise[3, 1:]), (0.1**ramp, 0.1**inner)]
    return torch.stack([torch.diag(d) + torch.diag(e, 1) + torch.diag(e, -1) for d, e in bands])


@each_dtype
@pytest.mark.parametrize("backend", ["native"], indirect=True)
@pytest.mark.parametrize("n", [22, 65, 128, 203])
def test_eigh_of_tridiagonal_matrices_that_are_hard_to_split(run, n, dtype):
    x = hard_tridiagonals(n).to(dtype)
    values, vectors = run("eigh", x)
    assert_decomposes(x, values, vectors)
    assert torch.equal(run("eigvalsh", x), values)


@pytest.mark.parametrize("backend", ["native"], indirect=True)
def test_small_eigenvalues_of_a_large_matrix_are_as_good_as_lapacks(run):
    grades = torch.logspace(0, -2, 100, dtype=torch.float64)
    x = (random_spd(8, n=100) * grades[:, None] * grades).float()
    exact, lapack = torch.linalg.eigvalsh(x.double()), torch.linalg.eigvalsh(x)
    assert (run("eigvalsh", x) / exact - 1).abs().amax(1).mean() <= 2 * (lapack / exact - 1).abs().amax(1).mean()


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


SKEWS = {"max_skews": (1e-4, 1e-2)}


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


def projected(s, radius):
    logs = matrix_function(s, torch.log)
    return matrix_function(logs * (radius.double() / logs.norm(dim=(1, 2))).clamp(max=1)[:, None, None], torch.exp)


def standing_step(run, root, radius):
    """The new root after a step of length zero, which only projects."""
    identity = torch.eye(root.shape[1], dtype=root.dtype).expand_as(root)
    return run("rpgd_step", root, identity, identity, torch.zeros_like(radius), radius)[0]


@each_dtype
@each_size
def test_a_step_projects(run, batch, n, dtype):
    root = torch.linalg.cholesky(random_spd(batch, n=n, condition=4)).mT.to(dtype)
    radius = torch.linspace(0, 1.5 * n**0.5, batch, dtype=dtype)  # from the centre itself to beyond every s
    assert relative_error(gram(standing_step(run, root, radius)), projected(gram(root), radius)) < tolerance(root)


@each_dtype
def test_a_step_raises_eigenvalues_that_rounding_has_lost(run, dtype):
    s = torch.tensor([[2, 0, 1], [2, 1e-15, 1]], dtype=dtype).diag_embed()
    expected = torch.tensor([4 * torch.finfo(dtype).eps, 1, 4], dtype=torch.float64)
    values = torch.linalg.svdvals(standing_step(run, s, s.new_full((2,), torch.inf)).double()).flip(1) ** 2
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


def every_call(batch, n=5):
    root, factor, gradient, size, radius = step_problem(batch, n, torch.float64)
    values, vectors = torch.linalg.eigh(gram(factor))
    return {
        "eigh": [gram(factor)],
        "eigvalsh": [gram(factor)],
        "compose": [vectors, values],
        "compose_backward": [vectors, values, values.log(), 1 / values, gradient],
        "eigh_backward": [vectors, values, gradient],
        "matrix_function": [gram(factor)],
        "pencil": [gram(factor), gram(root)],
        "pencil_backward": [factor, root, values, values.log(), 1 / values, gradient],
        "sandwich": [factor, gradient],
        "sandwich_backward": [factor, root, gradient],
        "rpgd_step": [root, factor, gradient, size, radius],
    }


each_primitive = pytest.mark.parametrize("name", list(every_call(1)))
OPTIONS = {"matrix_function": {"function": Elementary("log"), "max_skew": 1e-4}, "pencil": SKEWS}


@pytest.fixture
def call(run, name):
    """The results of the primitive under test, always as a tuple."""

    def results(*args):
        out = run(name, *args, **OPTIONS.get(name, {}))
        return out if isinstance(out, tuple) else (out,)

    return results


@each_primitive
def test_strides_do_not_matter(call, name):
    args = every_call(5)[name]
    spread = [torch.stack([t, t + torch.nan], -1)[..., 0] for t in args]
    by_columns = [t.mT.contiguous().mT if t.ndim > 1 else t for t in args]
    expected = call(*(t.contiguous() for t in args))
    for strided in (spread, by_columns):
        torch.testing.assert_close(call(*strided), expected, rtol=0, atol=1e-12)


@each_primitive
def test_a_nan_stays_in_its_matrix(call, name):
    args = every_call(5)[name]
    clean = call(*args)
    args[0][0, 3, 1] = torch.nan
    out = call(*args)
    for result, expected in zip(out, clean, strict=True):
        assert result[0].isnan().any()
        assert torch.equal(result[1:], expected[1:])


@each_primitive
def test_empty_batch(call, name):
    shapes = [(0, *t.shape[1:]) for t in call(*every_call(1)[name])]
    assert [t.shape for t in call(*every_call(0)[name])] == shapes


@each_primitive
@pytest.mark.parametrize("backend", ["native"], indirect=True)
@pytest.mark.parametrize("n", [3, 22, 64, 101])
def test_a_result_depends_on_neither_the_batch_nor_the_threads(call, name, n):
    args, before = every_call(9, n)[name], torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = call(*args)
        torch.set_num_threads(3)
        for part in (slice(9), slice(7, 8)):
            for result, whole in zip(call(*(t[part] for t in args)), expected, strict=True):
                assert torch.equal(result, whole[part])
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(("n", "k"), [(1, 1), (5, 9), (22, 7), (33, 33)])
@each_dtype
def test_congruence(run, n, k, dtype):
    x, w = torch.randn(5, n, n, dtype=dtype), torch.randn(k, n, dtype=dtype).T
    assert relative_error(run("congruence", x.mT, w), w.T.double() @ x.mT.double() @ w.double()) < tolerance(x)
