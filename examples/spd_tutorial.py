"""SPD Learn's adversarial tutorial, redone: Riemannian against Euclidean PGD, the certified curve, and a defence.

    python examples/spd_tutorial.py              # downloads BNCI2014-001, subject 9, with MOABB
    python examples/spd_tutorial.py trials.npz   # covariances `x` in µV², labels `y`, and `session` (0 trains, 1 tests)

It prints its tables and writes spd_tutorial.png.
"""

import sys

import numpy as np
import torch
from matplotlib.figure import Figure

import geoattack as ga


def from_moabb(subject=9):
    from moabb.datasets import BNCI2014_001
    from moabb.paradigms import MotorImagery

    epochs, names, meta = MotorImagery(n_classes=4).get_data(BNCI2014_001(), [subject])  # band-passed, in µV
    session = np.unique(meta["session"], return_inverse=True)[1]
    return {
        "x": np.stack([np.cov(e) for e in epochs]),
        "y": np.unique(names, return_inverse=True)[1],
        "session": session,
    }


data = np.load(sys.argv[1]) if len(sys.argv) > 1 else from_moabb()
x, y, test = torch.tensor(data["x"]).float(), torch.tensor(data["y"]), torch.tensor(data["session"] == 1)
budgets = np.linspace(0, 2.5, 11).tolist()


def trained(**defence):
    torch.manual_seed(0)
    model = ga.models.SPDNet((x.shape[-1],) * 2, classes=4)
    ga.train(model, x[~test], y[~test], epochs=100, batch_size=72, learning_rate=0.02, **defence)
    return model


plain, defended = trained(), trained(attack="rpgd", attack_options={"eps": 0.5, "steps": 2, "step_size": 0.5})
reports = {
    name: ga.evaluate(model, x[test], y[test], budgets, norm="airm")
    for name, model in (("plain", plain), ("adversarially trained", defended))
}
for name, report in reports.items():
    print(f"\n{name}\n{report}")

# A Frobenius budget is in µV², so also measure how far each attack moves the matrices on their own manifold.
right = plain(x[test]).argmax(1) == y[test]
figure = Figure(figsize=(12, 3.4), layout="constrained")
nominal, geodesic, defence = figure.subplots(1, 3, sharey=True)
for norm, name, smallest in (("airm", "Riemannian PGD", 2**-4), ("frobenius", "Euclidean PGD", 2**-8)):
    sizes = np.geomspace(smallest, 2, round(np.log2(2 / smallest)) + 1)
    examples = [ga.rpgd(plain, x[test], y[test], eps, norm=norm) for eps in sizes]
    curve = [(right & (plain(x_adv).argmax(1) == y[test])).double().mean().item() for x_adv in examples]
    lengths = [ga.spd.dist(x[test], x_adv).median().item() for x_adv in examples]
    print(f"\n{name}\n    eps  accuracy  median geodesic length")
    for row in zip(sizes, curve, lengths, strict=True):
        print("{:7.3g}  {:8.1%}  {:22.2f}".format(*row))
    nominal.semilogx(sizes, curve, "o-", label=name)
    geodesic.plot(lengths, curve, "o-", label=name)
for colour, (name, report) in zip(("C0", "C2"), reports.items(), strict=True):
    defence.plot(budgets, report.robust_accuracy, "o-", color=colour, label=name)
    defence.fill_between(budgets, report.certified_accuracy, report.robust_accuracy, color=colour, alpha=0.25)
nominal.set(title="At the same number", xlabel="ε, in each attack's own ball", ylabel="accuracy")
geodesic.set(title="At the same distance", xlabel="median affine-invariant distance moved")
defence.set(title="Attacked, shaded down to certified", xlabel="ε, affine-invariant")
for axes in (nominal, geodesic, defence):
    axes.axhline(0.25, color="grey", linestyle=":")
    axes.legend()
figure.savefig("spd_tutorial.png", dpi=90)
