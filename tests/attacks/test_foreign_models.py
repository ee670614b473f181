"""Other libraries' deep models, attacked as they are."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import geoattack as ga

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")

SPD_LEARN = {
    "SPDNet": {"subspacedim": 4},
    "PhaseSPDNet": {"subspacedim": 6, "order": 2},
    "TSMNet": {"n_spatiotemp_filters": 8, "n_bimap_filters": 5},
    "MAtt": {"temporal_out_channels": 6, "attention_in_features": 6, "attention_out_features": 4},
    "EEGSPDNet": {"n_filters": 4, "bimap_sizes": (2, 2)},
    "Green": {"n_freqs_init": 2},
    "TensorCSPNet": {"n_freqs": 2, "n_patches": 2, "dims": (6, 8, 8, 6)},
}


def lead(model, x, y):
    logits = getattr(model(x), "tensor", model(x))
    return logits[range(len(x)), y] - logits.scatter(1, y[:, None], -torch.inf).logsumexp(1)


def test_the_list_holds_every_model_of_spd_learn():
    assert set(pytest.importorskip("spd_learn.models").__all__) == set(SPD_LEARN)


@pytest.mark.parametrize("name", SPD_LEARN)
@pytest.mark.parametrize("wrapper", [None, "skorch", "braindecode"])
def test_spd_learn(name, wrapper):
    module = getattr(pytest.importorskip("spd_learn.models"), name)(n_chans=6, n_outputs=3, **SPD_LEARN[name])
    x = 10 * torch.randn(4, *[2] * (name == "TensorCSPNet"), 6, 128)
    model = module
    if wrapper:
        library = pytest.importorskip(wrapper)
        model = (library.NeuralNetClassifier if wrapper == "skorch" else library.EEGClassifier)(module).initialize()
    y = module.eval()(x).argmax(1)
    module.train()
    examples = [ga.rpgd(model, x, y, 0.5, 3, epochs=True), ga.pgd(model, x, y, 1.0, 3, epochs=True, random_start=False)]
    assert module.training
    assert all((lead(module.eval(), x_adv, y) < lead(module, x, y)).all() for x_adv in examples)


def test_evaluate_takes_a_classifier_of_epochs():
    module = pytest.importorskip("spd_learn.models").TSMNet(n_chans=6, n_outputs=2, **SPD_LEARN["TSMNet"])
    classifier, x = pytest.importorskip("braindecode").EEGClassifier(module).initialize(), 10 * torch.randn(4, 6, 128)
    y = classifier.predict(x.numpy())
    report = ga.evaluate(classifier, x.numpy(), y, [8.0], norm="airm", epochs=True)
    assert report.clean_accuracy == 1 and (classifier.predict(report.x_adv) != y).all()


def geoopt_model():
    geoopt = pytest.importorskip("geoopt")

    class Prototypes(nn.Module):
        def __init__(self):
            super().__init__()
            self.ball, self.encoder = geoopt.PoincareBall(0.5, learnable=True), nn.Linear(16, 4)
            self.points = geoopt.ManifoldParameter(self.ball.expmap0(torch.randn(3, 4) / 3), manifold=self.ball)

        def forward(self, x):
            return -self.ball.dist(self.ball.expmap0(self.encoder(x))[:, None], self.points)

    return Prototypes()


def hypll_model(batch_norm):
    pytest.importorskip("hypll")
    from hypll import nn as layers
    from hypll.manifolds.poincare_ball import Curvature, PoincareBall
    from hypll.tensors import TangentTensor

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.ball = ball = PoincareBall(Curvature(0.1, requires_grad=True))
            middle = layers.HBatchNorm(8, ball) if batch_norm else layers.HReLU(ball)
            self.layers = nn.Sequential(layers.HLinear(16, 8, ball), middle, layers.HLinear(8, 3, ball))

        def forward(self, x):
            return self.layers(self.ball.expmap(TangentTensor(x - 0.5, man_dim=1, manifold=self.ball)))

    return Network()


@pytest.mark.parametrize("library", ["geoopt", "hypll", "hypll with batch norm"])
def test_hyperbolic_libraries(library):
    model = geoopt_model() if library == "geoopt" else hypll_model("batch" in library)
    x, trainable = torch.rand(8, 16), [p.requires_grad for p in model.parameters()]
    y = getattr(model(x), "tensor", model(x)).argmax(1)
    for attack in (ga.fgsm, ga.agsm, ga.pgd, ga.pagd):
        assert lead(model, attack(model, x, y, 0.1), y).sum() < lead(model, x, y).sum()
    if library != "geoopt":
        ga.agsm(model, x, y, 0.1, output="poincare", c=model.ball.c())
    report = ga.evaluate(model, x, y, [0.5])
    assert report.robust_accuracy[0] < 0.3 and any("interact" in note for note in report.notes) == ("batch" in library)
    assert [p.requires_grad for p in model.parameters()] == trainable


def test_none_of_them_is_needed_to_import_geoattack():
    optional = {"spd_learn", "braindecode", "skorch", "geoopt", "hypll", "pyriemann", "mne", "sklearn", "timm"}
    optional |= {"torch._dynamo"}  # slow to import
    code = f"import sys; from geoattack import *; assert not {optional} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
