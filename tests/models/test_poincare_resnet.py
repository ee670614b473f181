import copy

import pytest
import torch

import geoattack as ga
from tests.models.poincare_reference import Reference, noisy_resnet
from tests.support import real_set, relative_error, saved_bytes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Triton's interpreter, on untaken branches
both_variants = pytest.mark.parametrize("variant", ["textbook", "authors"])
every_function = pytest.mark.parametrize(
    ("variant", "training"), [("textbook", False), ("textbook", True), ("authors", False)]
)


def logits_and_gradients(function, x, weights=()):
    x = x.detach().requires_grad_()
    logits = function(x)
    direction = torch.linspace(-1, 2, logits.numel()).view_as(logits).to(logits)
    return logits, *torch.autograd.grad((logits * direction).sum(), [x, *weights])


def assert_all_close(actual, expected, tolerance):
    for a, b in zip(actual, expected, strict=True):
        assert relative_error(a[None], b[None]) < tolerance


@every_function
def test_values_and_all_gradients_match_the_published_formulas(variant, training, device):
    model, x = noisy_resnet(variant, channels=2, curvature=0.3).train(training), torch.rand(2, 2, 7, 6).double()
    expected = logits_and_gradients(Reference(model), x, model.parameters())
    assert_all_close(logits_and_gradients(model.to(device), x.to(device), model.parameters()), expected, 1e-9)


@every_function
def test_float32_with_frozen_weights(variant, training):
    model, x = noisy_resnet(variant, 14, (8, 16, 35)).train(training), torch.rand(3, 3, 9, 12).double()
    expected = logits_and_gradients(Reference(model), x)
    assert_all_close(logits_and_gradients(model.float().requires_grad_(False), x.float()), expected, 1e-4)


@every_function
def test_points_that_reach_the_clip(variant, training):
    model, x = noisy_resnet(variant, curvature=1).train(training), 6 * torch.randn(2, 3, 6, 6).double()
    for name, value in model.state_dict().items():
        value *= 3 if name.endswith("spread") else 1.2
    reference = Reference(model)
    expected = logits_and_gradients(reference, x)
    assert reference.clipped > 50
    assert_all_close(logits_and_gradients(model, x), expected, 1e-4)


@every_function
@pytest.mark.parametrize("level", [0.5, 1e4])
@pytest.mark.parametrize("scale", [1, 100])
def test_gradients_are_finite_on_zero_patches_and_far_past_the_clip(variant, training, level, scale):
    model = ga.models.PoincareResNet(8, (3, 4, 5), variant=variant).train(training)
    for weight in model.parameters():
        weight.data *= scale
    model.group1[0].conv1.weight.data[0] = 0
    results = logits_and_gradients(model, torch.full((2, 3, 6, 6), level), model.parameters())
    assert all(result.isfinite().all() for result in results)


def test_the_gradient_in_a_grey_region_is_right():
    model, x = noisy_resnet(), torch.full((1, 3, 4, 4), 0.5, dtype=torch.float64)
    model.conv.bias.data.zero_()
    assert torch.autograd.gradcheck(model, x.requires_grad_(), fast_mode=True)


def test_second_derivatives():
    assert torch.autograd.gradgradcheck(
        noisy_resnet(), torch.rand(1, 3, 3, 3).double().requires_grad_(), fast_mode=True
    )


@both_variants
def test_only_the_authors_variant_mixes_samples(variant):
    model, x = noisy_resnet(variant), torch.rand(3, 3, 8, 8).double()
    alone = model(x[:1])
    assert alone.shape == (1, 10) and model.features(x).shape == (3, 5)
    assert model.samples_interact == (variant == "authors") == (relative_error(alone, model(x)[:1]) > 1e-12)


def test_stored_statistics_approach_those_of_a_repeated_batch():
    model, x = noisy_resnet().train(), torch.rand(4, 3, 4, 4).double()
    with torch.no_grad():
        for _ in range(150):
            in_training = model(x)
    assert relative_error(model.eval()(x), in_training) < 1e-4


@both_variants
def test_autocast_and_half_precision_compute_in_float32(variant):
    half, x = noisy_resnet(variant).bfloat16(), torch.rand(2, 3, 5, 5).bfloat16()
    model = copy.deepcopy(half).float()
    expected = model(x.float())
    assert torch.equal(half(x), expected)
    with torch.autocast("cpu"):
        assert torch.equal(model(x), expected)


@pytest.mark.parametrize("shape", [(0, 3, 4, 4), (1, 3, 1, 1), (2, 3, 33, 2)])
def test_any_batch_and_image_size(shape):
    assert noisy_resnet()(torch.rand(shape)).shape == (shape[0], 10)


@pytest.mark.parametrize("model", [ga.models.PoincareResNet, ga.models.EuclideanResNet])
def test_narrow_models_train_on_channels_stored_last(model):
    model, x = model(8, (4, 6, 8)), torch.rand(2, 32, 32, 3).permute(0, 3, 1, 2)
    weights = [model.group2[0].downsample.weight, model.group3[0].downsample.weight]
    actual = logits_and_gradients(model, x, weights)
    assert_all_close(actual, logits_and_gradients(model.double(), x.double(), weights), 1e-3)


@pytest.mark.parametrize("model", [ga.models.PoincareResNet, ga.models.EuclideanResNet])
def test_bad_arguments_are_named(model):
    for name, value in {"depth": 21, "widths": (8, 16), "classes": 0, "channels": 0, "curvature": 0}.items():
        with pytest.raises(ValueError, match=name):
            model(**{name: value})
    for shape in (2, 1, 8, 8), (3, 8, 8), (2, 8, 8, 3), (2, 3, 0, 8):
        with pytest.raises(ValueError, match=r"takes images \(batch, 3, height, width\)"):
            model(8)(torch.rand(shape))
    with pytest.raises(ValueError, match="divide by 255"):
        model(8)(torch.zeros(1, 3, 8, 8, dtype=torch.uint8))


@both_variants
def test_an_attack_keeps_at_most_four_times_the_memory_of_the_euclidean_twin(variant):
    x = torch.rand(4, 3, 32, 32, requires_grad=True)
    with ga.backend("native"):
        ours, twin = ga.models.PoincareResNet(variant=variant), ga.models.EuclideanResNet()
        assert saved_bytes(ours.eval().requires_grad_(False), x) < 4 * saved_bytes(twin.eval().requires_grad_(False), x)


def test_the_shipped_model_is_accurate():
    data, model = real_set("cifar10_test"), ga.models.load("poincare-resnet20-cifar10")
    with torch.no_grad():
        predicted = torch.cat([model(x.permute(0, 3, 1, 2) / 255).argmax(1) for x in data["x"].split(50)])
    assert len(predicted) == 10_000 and (predicted == data["y"]).float().mean() >= 0.8
