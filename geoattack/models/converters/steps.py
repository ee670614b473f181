"""One converter for each fitted pyRiemann or scikit-learn step, from its attributes to our layers.

A constant that the original derives at each call, such as the inverse root of a reference, is derived here by the same
formula in the same dtype: in float32 its error is part of the fitted function.
"""

from collections.abc import Callable
from itertools import combinations
from typing import Any

import numpy as np

from geoattack.models.pipeline import features, heads
from geoattack.models.pipeline.model import Layer

_METRICS = ("riemann", "logeuclid", "euclid")


class UnsupportedError(ValueError):
    """A step has an option that no converter covers."""


def _choice(name: str, value: Any, known: tuple[Any, ...]) -> Any:
    if value not in known:
        raise UnsupportedError(f"{name}={value!r} is not supported, only {', '.join(map(repr, known))}")
    return value


def _metric(step: Any, role: str) -> str:
    return _choice("metric", step.metric[role] if isinstance(step.metric, dict) else step.metric, _METRICS)


def _of_spectrum(matrix: np.ndarray, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    if not (values > 0).all():
        raise UnsupportedError("a matrix that it fitted is not positive definite")
    return vectors @ (function(values)[..., None] * vectors.swapaxes(-1, -2))


def _differential(matrix: np.ndarray, function: Callable[..., Any], slope: Callable[..., Any]) -> list[Layer]:
    """The derivative at `matrix` of a function of eigenvalues."""
    values, vectors = np.linalg.eigh(matrix)
    a, b = values[:, None], values[None, :]
    close = np.isclose(a, b, rtol=1e-12, atol=1e-12)
    quotients = np.where(close, slope(a), (function(a) - function(b)) / np.where(close, 1, a - b))
    scaling = features.Rescale(np.zeros_like(quotients), quotients)
    return [features.Congruence(vectors), scaling, features.Congruence(vectors.T)]


def _covariances(step: Any) -> list[Layer]:
    estimator = _choice("estimator", step.estimator, ("scm", "cov", "oas", "lwf"))
    for option in step.kwds:
        if estimator == "cov" or option not in ("assume_centered", "block_size"):
            raise UnsupportedError(f"its option {option} is not supported")
    centred = not step.kwds.get("assume_centered", False)
    if estimator in ("oas", "lwf"):
        return [features.ShrunkCovariance(centred, estimator)]
    return [features.Covariance(centred, lost=int(estimator == "cov"))]


def _erp_covariances(step: Any) -> list[Layer]:
    return [features.Prototypes(step.P_), *_covariances(step)]


def _xdawn_covariances(step: Any) -> list[Layer]:
    filters = [features.SpatialFilter(step.Xd_.filters_)] if step.applyfilters else []
    return [*filters, *_erp_covariances(step)]


def _csp(step: Any) -> list[Layer]:
    return [features.Congruence(step.filters_.T), *([features.LogDiagonal()] if step.log else [])]


def _tangent_space(step: Any) -> list[Layer]:
    if step.tsupdate:
        raise UnsupportedError("with tsupdate=True a trial's prediction depends on the other trials of its batch")
    metric, reference = _metric(step, "map"), step.reference_
    layers: list[Layer]
    if metric == "riemann":
        layers = [features.Congruence(_of_spectrum(reference, lambda v: 1 / np.sqrt(v))), features.Logarithm()]
    elif metric == "logeuclid":
        log = _of_spectrum(reference, np.log)
        layers = [features.Logarithm(), features.Rescale(log), *_differential(log, np.exp, np.exp)]
    else:
        layers = [features.Rescale(reference)]
    return [*layers, features.Triangle()]


def _from_tangent_space(step: Any) -> list[Layer]:
    metric, reference = _metric(step, "map"), step.reference_
    layers: list[Layer]
    if metric == "riemann":
        layers = [features.Exponential(), features.Congruence(_of_spectrum(reference, np.sqrt))]
    elif metric == "logeuclid":
        shift = features.Rescale(-_of_spectrum(reference, np.log))
        layers = [*_differential(reference, np.log, np.reciprocal), shift, features.Exponential()]
    else:
        layers = [features.Rescale(-reference)]
    return [features.FromTriangle(), *layers]


def _fgda(step: Any) -> list[Layer]:
    return [*_tangent_space(step._ts), features.Linear(step._W.T), *_from_tangent_space(step._ts)]


def _scaler(centre: Any, spread: Any, width: int) -> list[Layer]:
    return [features.Rescale(np.zeros(width) if centre is None else centre, 1 if spread is None else 1 / spread)]


def _standard_scaler(step: Any) -> list[Layer]:
    return _scaler(step.mean_ if step.with_mean else None, step.scale_, step.n_features_in_)


def _robust_scaler(step: Any) -> list[Layer]:
    return _scaler(step.center_, step.scale_, step.n_features_in_)


def _min_max_scaler(step: Any) -> list[Layer]:
    _choice("clip", step.clip, (False,))
    return [features.Rescale(-step.min_ / step.scale_, step.scale_)]


def _max_abs_scaler(step: Any) -> list[Layer]:
    _choice("clip", getattr(step, "clip", False), (False,))
    return _scaler(None, step.scale_, step.n_features_in_)


def _mdm(step: Any) -> list[Layer]:
    metric, means = _metric(step, "distance"), np.asarray(step.covmeans_)
    if metric == "riemann":
        return [heads.NearestRiemannMean(means)]
    if metric == "logeuclid":
        return [features.Logarithm(), heads.NearestFlatMean(_of_spectrum(means, np.log))]
    return [heads.NearestFlatMean(means)]


def _fgmdm(step: Any) -> list[Layer]:
    return [*_fgda(step._fgda), *_mdm(step._mdm)]


def _both_classes(rows: np.ndarray) -> np.ndarray:
    """A binary head has one row, whose score is positive for the second class."""
    return np.concatenate([-rows / 2, rows / 2]) if len(rows) == 1 else rows


def _linear_classifier(step: Any) -> list[Layer]:
    if not isinstance(step.coef_, np.ndarray):
        raise UnsupportedError("its coefficients are sparse: call densify() on it")
    weight = np.atleast_2d(step.coef_)
    bias = np.broadcast_to(step.intercept_, len(weight))
    return [features.Linear(_both_classes(weight), _both_classes(bias))]


def _svc(step: Any) -> list[Layer]:
    kernel, classes = _choice("kernel", step.kernel, ("linear", "rbf", "poly", "sigmoid")), len(step.classes_)
    if not isinstance(step.support_vectors_, np.ndarray):
        raise UnsupportedError("it was fitted on a sparse matrix")
    # dual_coef_ has a row for each class other than the support vector's own, in their order.
    owner, dual = np.repeat(np.arange(classes), step.n_support_), step.dual_coef_
    duels = [dual[j - 1] * (owner == i) + dual[i] * (owner == j) for i, j in combinations(range(classes), 2)]
    weight, bias = _both_classes(np.stack(duels)), _both_classes(step.intercept_)
    votes = [heads.Votes(classes, step.break_ties)] if classes > 2 else []
    if kernel == "linear":
        return [features.Linear(weight @ step.support_vectors_, bias), *votes]
    machine = heads.KernelMachine(step.support_vectors_, weight, bias, kernel, step._gamma, step.coef0, step.degree)
    machine.log_ratio = kernel == "rbf" and not (votes and step.break_ties)  # which reads the margins' sizes
    return [machine, *votes]


Converter = Callable[[Any], list[Layer]]
_LINEAR_CLASSIFIERS = (
    "LogisticRegression", "LogisticRegressionCV", "LinearDiscriminantAnalysis", "LinearSVC", "RidgeClassifier",
    "RidgeClassifierCV", "SGDClassifier", "Perceptron",
)  # fmt: skip

TRANSFORMERS: dict[str, Converter] = {
    "pyriemann.Covariances": _covariances,
    "pyriemann.ERPCovariances": _erp_covariances,
    "pyriemann.XdawnCovariances": _xdawn_covariances,
    "pyriemann.CSP": _csp,
    "pyriemann.TangentSpace": _tangent_space,
    "pyriemann.FGDA": _fgda,
    "sklearn.StandardScaler": _standard_scaler,
    "sklearn.RobustScaler": _robust_scaler,
    "sklearn.MinMaxScaler": _min_max_scaler,
    "sklearn.MaxAbsScaler": _max_abs_scaler,
}
CLASSIFIERS: dict[str, Converter] = {
    "pyriemann.MDM": _mdm,
    "pyriemann.FgMDM": _fgmdm,
    "sklearn.SVC": _svc,
    "sklearn.NuSVC": _svc,
    **{f"sklearn.{name}": _linear_classifier for name in _LINEAR_CLASSIFIERS},
}
