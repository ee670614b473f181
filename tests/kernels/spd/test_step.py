"""The step of Riemannian PGD against the textbook's, in float64."""

import pytest
import torch

from tests.kernels.spd.shared import (
    SCALES,
    each_dtype,
    each_size,
    gram,
    matrix_function,
    step_problem,
    tolerance,
)
from tests.support import SPD_SETS, airm_distance, random_spd, real_set, relative_error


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
