import numpy as np
import pytest
import torch
from torch import nn

import geoattack as ga
from tests.support import airm_distance, random_spd


def covariance(x):
    return torch.stack([epoch.double().cov() for epoch in x])


@pytest.fixture
def epochs():
    return (torch.linalg.cholesky(random_spd(10, n=5, condition=1e4)) @ torch.randn(10, 5, 80).double() + 3).float()


def test_it_is_the_attack_on_the_covariance(epochs):
    inner = ga.models.SPDNet((5, 4), 3).double()
    x_adv = ga.rpgd(lambda x: inner(covariance(x)), epochs.double(), None, 0.7, 10, epochs=True)
    assert airm_distance(covariance(x_adv), ga.rpgd(inner, covariance(epochs), None, 0.7, 10)).max() < 1e-6


@pytest.mark.parametrize("attack", [ga.fgsm, ga.agsm, ga.pgd, ga.pagd, ga.rpgd])
@pytest.mark.parametrize("unit", [1, 1e-6])
def test_the_result_is_a_spatial_filter_within_the_ball(epochs, attack, unit):
    head, x = nn.Linear(400, 3), epochs * unit
    x_adv = attack(lambda x: head(x.flatten(1) / unit), x, None, 0.5, norm="airm", epochs=True)
    moved = airm_distance(covariance(x), covariance(x_adv))
    assert x_adv.dtype == x.dtype and moved.max() <= 0.5 * (1 + 1e-6) and moved.min() > 0.45
    filtered = torch.linalg.lstsq(x.double().mT, x_adv.double().mT).solution.mT @ x.double()
    assert (filtered - x_adv).abs().max() < 1e-5 * x.abs().max()


def test_an_average_reference_is_kept(epochs):
    x = epochs - epochs.mean(1, keepdim=True)
    x_adv = ga.pgd(nn.Sequential(nn.Flatten(), nn.Linear(400, 2)), x, None, 0.5, norm="airm", epochs=True)
    assert x_adv.sum(1).abs().max() < 1e-5 * x.abs().max()
    moved = airm_distance(covariance(x[:, :4]), covariance(x_adv[:, :4]))  # any four channels span the range
    assert moved.max() <= 0.5 * (1 + 1e-6) and moved.min() > 0.45


def test_epochs_are_never_guessed_and_additive_budgets_have_no_bounds(epochs):
    model = ga.models.SPDNet((5, 5), 2, estimator="covariance")
    with pytest.raises(ValueError, match="epochs=True"):
        ga.rpgd(model, epochs)
    with pytest.raises(ValueError, match="not symmetric"):
        ga.rpgd(model, epochs[..., :5])
    assert (ga.pgd(model, epochs, None, 2.0, epochs=True) - epochs).abs().max() == pytest.approx(2)


def test_mne_epochs_are_accepted(epochs):
    mne = pytest.importorskip("mne")
    recording = mne.EpochsArray(epochs.numpy() * 1e-6, mne.create_info(5, 100, "eeg"), verbose=False)
    inner = ga.models.SPDNet((5, 5), 2, estimator="covariance")
    inner.classifier.bias.data -= inner(epochs).mean(0).detach()
    model, volts = lambda x: inner(x * 1e6), recording.get_data()
    assert torch.equal(ga.rpgd(model, recording, steps=3), ga.rpgd(model, volts, steps=3, epochs=True))
    x_adv, found = ga.min_distance(model, recording, norm="airm")
    torch.testing.assert_close(airm_distance(covariance(torch.tensor(volts)), covariance(x_adv)), found)
    report = ga.evaluate(model, recording, None, [1.05 * found.max().item()], norm="airm")
    assert report.robust_accuracy == [0] and np.array_equal(recording.get_data(), volts)
