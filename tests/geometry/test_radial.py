import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import geoattack as ga

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Triton's interpreter, on untaken branches


def textbook(h, shift):
    unit = h.double() / h.double().norm(dim=-1, keepdim=True)
    radial = (shift * unit).sum(-1, keepdim=True) * unit
    return radial, shift - radial


@pytest.mark.parametrize("h_scale", [1e-30, 1, 1e12])
@pytest.mark.parametrize("shift_scale", [1e-30, 1e-3, 1e5])
def test_is_the_textbook_split_at_any_scale(h_scale, shift_scale, device):
    h = (h_scale * torch.randn(4, 1, 10, device=device)).requires_grad_()
    shift = (shift_scale * torch.randn(3, 10, device=device)).requires_grad_()
    weights = torch.randn(4, 3, 10, device=device)
    ours, expected = ga.radial_angular(h, shift), textbook(h, shift)
    gradients = [torch.autograd.grad((weights * parts[1]).sum(), (h, shift)) for parts in (ours, expected)]
    for actual, reference in zip(ours + gradients[0], expected + gradients[1], strict=True):
        assert_close(actual, reference.float(), rtol=0, atol=1e-6 * reference.abs().max().item() + 1e-44)


def test_a_nearly_radial_shift_keeps_its_small_angular_part(device):
    h = torch.randn(5, 100, device=device)
    shift = 3 * h + 1e-6 * torch.randn_like(h)
    assert_close(ga.radial_angular(h, shift)[1], textbook(h, shift)[1].float(), rtol=1e-6, atol=1e-13)


def test_at_the_origin_everything_is_angular(device):
    h, shift = torch.zeros(2, 3, device=device, requires_grad=True), torch.randn(2, 3, device=device).requires_grad_()
    radial, angular = ga.radial_angular(h, shift)
    (radial + 2 * angular).sum().backward()
    assert not radial.any() and torch.equal(angular, shift)
    assert not h.grad.any() and shift.grad.eq(2).all()


def test_a_nan_in_h_spoils_its_whole_row(device):
    h = torch.tensor([1, torch.nan], device=device)
    assert all(part.isnan().all() for part in ga.radial_angular(h, torch.ones_like(h)))


@pytest.mark.parametrize(
    ("h_dtype", "shift_dtype"),
    [(torch.float16, torch.float16), (torch.bfloat16, torch.float32), (torch.float32, torch.float64)],
)
def test_dtypes_promote(h_dtype, shift_dtype, device):
    h, shift = torch.randn(3, 5).to(device, h_dtype).requires_grad_(), torch.randn(3, 5).to(device, shift_dtype)
    ours, expected = ga.radial_angular(h, shift), tuple(part.to(shift_dtype) for part in textbook(h, shift))
    assert_close(ours, expected)
    assert_close(*(torch.autograd.grad(parts[0].sum(), h) for parts in (ours, expected)))


def test_autocast_and_inference_mode_change_nothing(device):
    h, shift = torch.randn(2, 3, 5, device=device)
    expected = ga.radial_angular(h, shift)
    with torch.autocast(device), torch.inference_mode():
        assert_close(ga.radial_angular(h.clone(), shift), expected, rtol=0, atol=0)


def test_the_backward_pass_stays_on_the_back_end_of_the_forward_pass():
    h, shift = torch.randn(3, 5, requires_grad=True), torch.randn(3, 5)
    with ga.backend("native"):
        loss = ga.radial_angular(h, shift)[0].sum()
    with ga.backend("torch"), torch.profiler.profile() as profile:
        loss.backward()
    assert "aten::mul" not in {event.name for event in profile.events()}
    assert_close(h.grad, torch.autograd.grad(textbook(h, shift)[0].sum(), h)[0])


def test_transforms_and_compilation():
    h, shift = torch.randn(2, 4, 5, dtype=torch.float64)
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        assert_close(*(torch.vmap(transform(split))(h, shift) for split in (ga.radial_angular, textbook)))
    traced = make_fx(ga.radial_angular)(torch.ones_like(h), torch.ones_like(h))
    assert_close(traced(h, shift), textbook(h, shift))
    compiled = torch.compile(ga.radial_angular, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(compiled(h, shift), textbook(h, shift))


def test_second_derivatives_when_one_operand_comes_from_the_other():
    h = torch.randn(4, dtype=torch.float64)
    hessians = [
        torch.autograd.functional.hessian(lambda h, split=split: split(h, h.sin())[1].square().sum(), h)
        for split in (ga.radial_angular, textbook)
    ]
    assert_close(*hessians)


def test_a_cotangent_without_memory(device):
    h = torch.randn(3, 5, device=device, requires_grad=True)
    ga.radial_angular(h, torch.randn_like(h))[1].sgn().sum().backward()  # sgn passes back a virtual zero tensor
    assert not h.grad.any()


@pytest.mark.parametrize(
    ("h", "shift", "error", "message"),
    [
        (torch.ones(2, 3), torch.ones(2, 4), ValueError, r"last axes do not match: h is \(2, 3\)"),
        (torch.ones(2, 3), torch.ones(2, 1), ValueError, "last axes do not match"),
        (torch.ones(2, 3), torch.ones(4, 3), ValueError, "do not broadcast"),
        (torch.ones(3), torch.ones(3, device="meta"), ValueError, "devices differ"),
        (torch.ones(()), torch.ones(3), ValueError, "h needs a last axis"),
        (torch.ones(3), torch.ones(3, dtype=torch.int64), TypeError, "shift must hold real floating-point"),
        ([1.0], torch.ones(1), TypeError, "h must be a tensor, not list"),
    ],
)
def test_bad_input_is_refused(h, shift, error, message):
    with pytest.raises(error, match=message):
        ga.radial_angular(h, shift)
