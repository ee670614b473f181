"""Attacks on hyperbolic input, and on models with hyperbolic output."""

import pytest
import torch
from torch import nn

import geoattack as ga
from tests.attacks.cases import network, samples


def embed(space, tangent, c):
    if space == "poincare":
        return ga.poincare.expmap0(tangent, c)
    return ga.lorentz.expmap0(nn.functional.pad(tangent, (1, 0)), c)


@pytest.mark.parametrize("space", ["poincare", "lorentz"])
@pytest.mark.parametrize("c", [0.1, 1.0, 3.0])
def test_the_steepest_way_from_a_prototype_is_the_geodesic(space, c):
    geometry, points = getattr(ga, space), embed(space, torch.randn(21, 5, dtype=torch.float64) / 2, c)
    prototype, x = points[0], points[1:]

    def model(x):
        distance = geometry.dist(x, prototype, c)
        return torch.stack([-distance, torch.full_like(distance, -99)], 1)

    for attack in (ga.fgsm, ga.rpgd):
        x_adv = attack(model, x, None, 0.7, norm=space, c=torch.tensor(c, dtype=torch.float64))
        torch.testing.assert_close(geometry.dist(x_adv, prototype, c), geometry.dist(x, prototype, c) + 0.7)


@pytest.mark.parametrize(("space", "reach"), [("poincare", 6.5), ("lorentz", 10)])
def test_points_far_out_stay_valid(space, reach):
    x = embed(space, reach * nn.functional.normalize(torch.randn(50, 3, 4), dim=-1), 1.0)
    head, geometry = nn.Linear(3 * x.shape[-1], 3), getattr(ga, space)
    x_adv = ga.pgd(lambda x: head(geometry.logmap0(x).flatten(1)), x, None, 3.0, norm=space)
    moved = geometry.dist(x.double(), x_adv.double())
    assert moved.max() <= 3 * (1 + 1e-6) and moved.median() > 2.5


@pytest.mark.parametrize("space", ["poincare", "lorentz"])
@pytest.mark.parametrize("attack", [ga.agsm, ga.pagd, lambda *a, **k: ga.pagd(*a, shift="previous", steps=3, **k)])
def test_hyperbolic_output_is_read_through_log0(space, attack):
    model, x, y = network().double(), samples("linf", 20).double(), torch.randint(3, (20,))
    expected = attack(model, x, y, 0.1)
    curved = lambda x: embed(space, model(x), 0.5)  # noqa: E731
    torch.testing.assert_close(attack(curved, x, y, 0.1, output=space, c=0.5), expected)
    torch.testing.assert_close(attack(model, x, y, 0.1, features=curved, output=space, c=0.5), expected)
    with pytest.raises(ValueError, match=r"sample 0 .*has an output that"):
        attack(lambda x: 100 * model(x), x, y, output=space)
