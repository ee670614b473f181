"""SPD Learn's models and its tutorial's call."""

import pytest
import torch
from torch import nn

import geoattack as ga
from tests.support import SPD_SETS, airm_distance, peak_bytes, random_spd, real_set, trained_spd_learn

spd_learn = pytest.importorskip("spd_learn")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.parametrize("name", SPD_SETS)
def test_real_sets_robust_accuracy_is_no_higher_than_spd_learns(name):
    model, x, y = trained_spd_learn(name)
    x, y = x[:: len(x) // 40], y[:: len(x) // 40]
    arguments = (x, y, 0.5, nn.CrossEntropyLoss(), 20, 0.1)
    peer = (model(spd_learn.functional.spd_rpgd_attack(model, *arguments)).argmax(1) == y).sum()
    assert peer < (model(x).argmax(1) == y).sum()
    for x_adv in (ga.spd_rpgd_attack(model, *arguments), ga.rpgd(ga.models.convert(model), x, y, 0.5, 20)):
        assert (model(x_adv).argmax(1) == y).sum() <= peer
        assert airm_distance(x, x_adv).max() <= 0.5 * (1 + 1e-6)


@pytest.mark.parametrize("name", SPD_SETS[1:])
def test_real_average_referenced_data_keeps_its_reference(name):
    x = real_set(name)["x"][:60].double()
    n = x.shape[-1]
    reference = torch.eye(n, dtype=torch.float64) - 1 / n
    x = ga.spd.symmetric(reference @ x @ reference).float()
    x_adv = ga.rpgd(ga.models.SPDNet((n, n // 2), 2), x, None, 0.5, 8)
    basis = torch.linalg.eigh(reference).eigenvectors[:, 1:]
    moved = airm_distance(*(basis.T @ m.double() @ basis for m in (x, x_adv)))
    assert moved.min() > 0.49 and moved.max() <= 0.5 * (1 + 1e-6)
    assert (x_adv.double().sum(-1).abs().amax(1) < 1e-5 * x.abs().amax((1, 2))).all()


@pytest.mark.parametrize("library", ["skorch", "braindecode"])
def test_a_fitted_classifier_is_attacked_as_in_the_tutorial(library):
    data = ga.data.emg()
    module = spd_learn.SPDNet("cov", subspacedim=8, n_chans=8, n_outputs=4)
    settings = {"optimizer": torch.optim.Adam, "lr": 0.03, "max_epochs": 5, "train_split": None, "verbose": 0}
    if library == "skorch":  # its module returns probabilities
        classifier = pytest.importorskip(library).NeuralNetClassifier(nn.Sequential(module, nn.Softmax(1)), **settings)
    else:
        classifier = pytest.importorskip(library).EEGClassifier(module, **settings)
    classifier.fit(data.x_train.numpy(), data.y_train.numpy())
    x, y, training = data.x_test, data.y_test, classifier.module_.training
    x_adv = ga.spd_rpgd_attack(classifier, x, y, 0.5, nn.CrossEntropyLoss(), n_iterations=10, step_size=0.1)
    assert classifier.module_.training == training
    assert airm_distance(x_adv, ga.rpgd(module, x, y, 0.5, 10)).max() < 1e-2
    assert classifier.score(x_adv.numpy(), y.numpy()) < classifier.score(x.numpy(), y.numpy()) - 0.2


def test_another_criterion_gives_the_gradient():
    model, x, y = ga.models.SPDNet((5, 5), 3).double(), random_spd(10, n=5), torch.randint(3, (10,))
    for criterion, targets in [(nn.MultiMarginLoss(margin=9), y), (nn.MSELoss(), torch.randn(10, 3).double())]:
        expected = spd_learn.functional.spd_rpgd_attack(model, x, targets, 0.5, criterion, 1, 0.1)
        x_adv = ga.spd_rpgd_attack(model, x, targets, 0.5, criterion, 1, 0.1)
        stepped = airm_distance(expected, x_adv) < 1e-8
        assert stepped.sum() >= 8 and (stepped | (airm_distance(x, x_adv) < 1e-8)).all()  # or the margin kept x


def test_a_foreign_models_eigh_runs_on_our_solver_only_during_the_attack():
    model, x = spd_learn.SPDNet("cov", subspacedim=5, n_chans=5, n_outputs=2), random_spd(10, n=5).float()

    def lapack_calls(run):
        with ga.backend("native"), torch.profiler.profile() as profile:
            run()
        return sum(event.name == "aten::linalg_eigh" for event in profile.events())

    assert lapack_calls(lambda: ga.rpgd(model, x, steps=2)) == 0
    assert lapack_calls(lambda: model(x)) == 2


def test_peak_memory_does_not_grow_with_the_steps():
    model, x = ga.models.SPDNet((16, 16), 2), random_spd(64, n=16).float()

    def peak(steps):  # short steps stay inside the ball, so that finishing takes the same memory
        return peak_bytes(lambda: ga.rpgd(model, x, steps=steps, step_size=1e-3))

    assert x.nbytes < peak(60) <= 1.01 * peak(8)
