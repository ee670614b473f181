import pytest
import torch

import geoattack as ga
from bench.harness import DEVICE, OURS, beside
from tests.support import relative_error

# Operands: points, and vectors that are tangent at the first point.
TWO_POINT = {
    "poincare": {"mobius_add": "xy", "dist": "xy", "expmap": "xv", "logmap": "xy", "transp": "xyv", "gyration": "xyv"},
    "lorentz": {"dist": "xy", "expmap": "xv", "logmap": "xy", "transp": "xyv", "proju": "xy", "inner": "xy"},
}
ONE_POINT = {space: {"expmap0": "o", "logmap0": "x"} for space in TWO_POINT}


def listed(*tables):
    cases = [(space, *item) for table in tables for space in table for item in table[space].items()]
    return pytest.mark.parametrize(("space", "name", "kinds"), cases)


def draw(space, kinds, count, width):
    x, y, v = (torch.rand(3, count, width, device=DEVICE) - 0.5) / width**0.5
    origin = v
    if space == "lorentz":
        x, y, origin = ga.lorentz.lift(4 * x), ga.lorentz.lift(4 * y), torch.nn.functional.pad(v, (1, 0))
        v = ga.lorentz.proju(x, origin)
    return [{"x": x, "y": y, "v": v, "o": origin}[kind].clone() for kind in kinds]


def operation(contender, space, name):
    if contender == OURS:
        return getattr(getattr(ga, space), name)
    geoopt = pytest.importorskip("geoopt")
    if name == "inner":
        return geoopt.manifolds.lorentz.math.inner
    return getattr((geoopt.PoincareBall() if space == "poincare" else geoopt.Lorentz()).to(DEVICE), name)


def check(result, space, name, operands):
    """Loosely, because the peer's float32 results are loose."""
    expected = operation(OURS, space, name)(*(x.detach()[:100].double() for x in operands))
    assert relative_error(result[None, :100], expected[None]) < 1e-2


@beside("geoopt")
@listed(TWO_POINT)
@pytest.mark.parametrize(("count", "width"), [(125_000, 8), (1000, 1024)])
def test_forward_and_backward(race, contender, space, name, kinds, count, width):
    function, operands = operation(contender, space, name), draw(space, kinds, count, width)
    cotangent = torch.randn_like(function(*operands))
    operands = [x.requires_grad_() for x in operands]

    def run():
        result = function(*operands)
        torch.autograd.grad(result, operands, cotangent)
        return result

    check(race(f"{space}.{name} and its gradient, {count} × {width}", run), space, name, operands)


@beside("geoopt")
@listed(TWO_POINT, ONE_POINT)
def test_one_row(race, contender, space, name, kinds):
    function, operands = operation(contender, space, name), draw(space, kinds, 1, 16)
    check(race(f"{space}.{name}, one row of 16", lambda: function(*operands)), space, name, operands)


@beside("a plain product")
def test_nearest_neighbours(race, contender):
    x, y = (ga.lorentz.lift(torch.randn(count, 512, device=DEVICE) / 20) for count in (500, 25_000))
    flipped = torch.cat([x[:, :1], -x[:, 1:]], 1)
    table = (lambda: ga.lorentz.cdist(x, y)) if contender == OURS else (lambda: flipped @ y.T)
    nearest = race("lorentz.cdist and top 10, 500 × 25,000 × 512", lambda: table().topk(10, largest=False).indices)
    assert nearest[0, 0] == ga.lorentz.dist(x[0], y).argmin()
