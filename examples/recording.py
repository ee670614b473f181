"""Plots a clean and an attacked recording. The signals are synthesised to have real EMG covariances."""

import torch

import geoattack as ga

torch.manual_seed(0)
data = ga.data.emg()
train, test = (torch.linalg.cholesky(x) @ torch.randn(len(x), 8, 250) for x in (data.x_train, data.x_test))
model = ga.models.SPDNet((8, 8), classes=4, estimator="covariance")  # takes epochs (batch, channels, time)
ga.train(model, train, data.y_train, epochs=10, learning_rate=0.05)

x_adv, distance = ga.min_distance(model, test[:1], norm="airm", epochs=True)
before, after = (data.classes[model(x).argmax()] for x in (test[:1], x_adv))
print(f"A spatial filter of size {distance.item():.2f} turns {before} into {after}")
ga.plot_recording(test[0], x_adv[0]).savefig("recording.png")
