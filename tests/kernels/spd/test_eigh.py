"""The eigensolver of every back end against float64."""

import pytest
import torch

from tests.kernels.spd.shared import (
    SCALES,
    each_dtype,
    each_size,
    gram,
    tolerance,
)
from tests.support import SPD_SETS, random_spd, real_set, relative_error, with_spectrum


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
