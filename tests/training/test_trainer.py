import pytest
import torch
from torch import nn

import geoattack as ga
from geoattack.training.augment import crop_and_flip
from geoattack.training.muon import Muon


def network():
    torch.manual_seed(1)
    return nn.Sequential(
        nn.Flatten(), nn.Linear(64, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Dropout(0.1), nn.Linear(48, 10)
    )


def resnet():
    torch.manual_seed(1)
    return ga.models.PoincareResNet(8, (2, 3, 4), channels=1)


@pytest.mark.parametrize(("network", "options"), [(network, {}), (resnet, {"optimiser": "muon", "crops": [5, 6, 6]})])
def test_a_resumed_run_ends_as_an_unbroken_one(network, options, tmp_path):
    data = ga.data.digits()
    x, y = (data.x_train[:200] * 255).byte(), data.y_train[:200]
    settings = {"epochs": 4, "augment": True, "attack": "pgd", "attack_options": {"steps": 1}, "attacked_share": 0.5}
    settings |= options
    unbroken, broken, resumed = network(), network(), network()
    state = torch.get_rng_state()
    history = ga.train(unbroken, x, y, **settings)
    assert torch.equal(torch.get_rng_state(), state)

    def interrupt(epoch):
        if epoch.number == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ga.train(broken, x, y, checkpoint=tmp_path / "run.pt", on_epoch=interrupt, **settings)
    later = []
    assert ga.train(resumed, x, y, checkpoint=tmp_path / "run.pt", on_epoch=later.append, **settings) == history
    assert later == history[2:]
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="other data"):
        ga.train(resumed, x, y.flip(0), checkpoint=tmp_path / "run.pt", **settings)


def test_adversarial_training_buys_robustness():
    data, robust = ga.data.digits(), []
    for options in ({}, {"attack": "fgsm", "attack_options": {"eps": 0.15}}):
        model = network()
        ga.train(model, data.x_train, data.y_train, epochs=12, **options)
        robust.append((model(ga.pgd(model, data.x_test, data.y_test, 0.15)).argmax(1) == data.y_test).float().mean())
    assert robust[1] > robust[0] + 0.15


def test_augmentation_gives_shifted_and_mirrored_copies():
    image = torch.rand(1, 3, 5, 6)
    padded = nn.functional.pad(image, (1,) * 4, value=0.5)
    crops = torch.cat([padded[..., i : i + 5, j : j + 6] for i in range(3) for j in range(3)])
    matches = (crop_and_flip(image.expand(400, -1, -1, -1), 1)[:, None] == torch.cat([crops, crops.flip(3)])).all(
        (2, 3, 4)
    )
    assert matches.any(1).all() and matches.any(0).all()


def test_the_first_epochs_see_crops_of_the_given_sizes():
    model, image, seen = resnet(), torch.rand(1, 1, 8, 7), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    ga.train(model, image, [0], epochs=3, augment=True, crops=[4, 7])
    assert [x.shape[2:] for x in seen] == [(4, 4), (7, 7), (8, 7)] and torch.isin(seen[1], image).all()
    with pytest.raises(ValueError, match="crops"):
        ga.train(model, image, [0], augment=True, crops=[8])


def test_muon_follows_torchs_on_flattened_filters():
    start = torch.randn(3, 4, 2, 3, 3) / 10
    ours, theirs = [nn.Parameter(w.clone()) for w in start], [nn.Parameter(w.flatten(1).clone()) for w in start]
    optimisers = Muon(ours, 0.1, 0.5), torch.optim.Muon(theirs, 0.1, 0.5, momentum=0.9)
    for gradients in torch.randn(5, *start.shape):
        for a, b, gradient in zip(ours, theirs, gradients, strict=True):
            a.grad, b.grad = gradient, gradient.flatten(1).clone()
        for optimiser in optimisers:
            optimiser.step()
    # Theirs works in bfloat16. The weights move by about 0.1.
    torch.testing.assert_close(torch.stack(ours).flatten(2), torch.stack(theirs), rtol=0, atol=4e-3)


def test_a_label_out_of_range_is_named():
    with pytest.raises(ValueError, match="sample 1 has a label out of range"):
        ga.train(network(), torch.rand(3, 64), [0, 10, 2])
