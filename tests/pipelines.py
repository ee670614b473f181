"""Fitted pipelines, and data for them."""

from functools import cache

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import geoattack as ga
from tests.support import real_set

pytest.importorskip("pyriemann")
from pyriemann.classification import MDM, FgMDM
from pyriemann.spatialfilters import CSP
from pyriemann.tangentspace import TangentSpace

REFERENCE = {
    "MDM": lambda: [MDM()],
    "FgMDM": lambda: [FgMDM()],
    "TangentSpace, logistic": lambda: [TangentSpace(), LogisticRegression(max_iter=500)],
    "TangentSpace, linear SVC": lambda: [TangentSpace(), SVC(kernel="linear")],
    "TangentSpace, searched RBF": lambda: [TangentSpace(), StandardScaler(), GridSearchCV(SVC(), {"C": [1, 5]}, cv=2)],
    "CSP, LDA": lambda: [CSP(6), LinearDiscriminantAnalysis()],
}


def fit(steps, x, y):
    return make_pipeline(*steps).fit(x, y)


@cache
def emg():
    """(x_train, y_train, x_test, y_test) in NumPy, with names for labels."""
    data = ga.data.emg()
    names = np.array(data.classes)
    return data.x_train[::8].numpy(), names[data.y_train[::8]], data.x_test[::8].numpy(), names[data.y_test[::8]]


@cache
def halves(name):
    """The same from a real set, with labels from 1: BNCI by session, and the others trial by trial."""
    data = real_set(name)
    x, y = data["x"].numpy(), data["y"].numpy() + 1
    test = data["session"].numpy() == 1 if name.startswith("bnci") else np.arange(len(x)) % 2 == 1
    return x[~test], y[~test], x[test], y[test]


def epochs_with(covariances, time):
    """Float64 epochs whose centred sample covariances are these."""
    noise = np.random.default_rng(len(covariances)).standard_normal((len(covariances), time, covariances.shape[-1]))
    white = np.linalg.qr(noise - noise.mean(1, keepdims=True)).Q.swapaxes(1, 2) * np.sqrt(time)
    return np.linalg.cholesky(covariances.astype(np.float64)) @ white


@cache
def evoked():
    """Epochs in volts, off zero, of which the targets carry a wave."""
    x_train, _, x_test, _ = emg()
    parts = []
    for covariances in (x_train, x_test):
        x = epochs_with(covariances / np.trace(covariances, axis1=1, axis2=2)[:, None, None], 48)
        target = np.arange(len(x)) % 3 == 0
        x[target] += 0.1 * np.linspace(-1, 2, 8)[:, None] * np.sin(np.arange(48) / 4)
        parts += [1e-5 * (x + 0.2), np.where(target, "Target", "NonTarget")]
    return tuple(parts)


def positions(model, y):
    return torch.from_numpy(np.searchsorted(model.classes_, y))
