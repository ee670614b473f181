"""Walks a fitted scikit-learn estimator, through pipelines and searches, and converts each step that it meets."""

from collections.abc import Callable
from typing import Any

from geoattack.models.converters.steps import CLASSIFIERS, TRANSFORMERS, UnsupportedError
from geoattack.models.pipeline.model import ConvertedPipeline, Layer

_SEARCHES = ("GridSearchCV", "RandomizedSearchCV", "HalvingGridSearchCV", "HalvingRandomSearchCV")
_CONTAINERS: dict[str, Callable[[Any], list[Any]]] = {
    "sklearn.Pipeline": lambda pipeline: [step for _, step in pipeline.steps if step not in (None, "passthrough")],
    "pyriemann.TSClassifier": lambda classifier: [classifier._pipe],
    **{f"sklearn.{name}": lambda search: [search.best_estimator_] for name in _SEARCHES},
}
_KNOWN = {*_CONTAINERS, *TRANSFORMERS, *CLASSIFIERS}
_SHOWN = ("estimator", "metric", "kernel", "log")


def is_pipeline(model: Any) -> bool:
    """Whether this is a scikit-learn estimator, other than skorch's, which holds a torch model."""
    ancestors = {_key(kind) for kind in type(model).__mro__}
    return "sklearn.BaseEstimator" in ancestors and "skorch.NeuralNet" not in ancestors


def convert_pipeline(estimator: Any) -> ConvertedPipeline:
    *transformers, classifier = _steps(estimator) or [estimator]
    layers = [layer for step in transformers for layer in _layers(step, last=False)]
    return ConvertedPipeline([*layers, *_layers(classifier, last=True)], classifier.classes_).eval()


def _steps(estimator: Any) -> list[Any]:
    if (kind := _kind(estimator)) not in _CONTAINERS:
        return [estimator]
    return [step for part in _read(_CONTAINERS[kind], estimator) for step in _steps(part)]


def _layers(step: Any, last: bool) -> list[Layer]:
    name, kind, table = type(step).__name__, _kind(step), CLASSIFIERS if last else TRANSFORMERS
    if kind not in table:
        reason = "the last step must be a classifier" if last else "it is supported as the last step only"
        raise ValueError(f"cannot convert {name}: {reason}")
    layers = _read(table[kind], step)
    options = ", ".join(f"{option}={getattr(step, option)!r}" for option in _SHOWN if hasattr(step, option))
    for layer in layers:
        layer.origin = f"{name}({options})"
    return layers


def _read(converter: Callable[[Any], list[Any]], step: Any) -> list[Any]:
    try:
        return converter(step)
    except UnsupportedError as error:
        raise ValueError(f"cannot convert {type(step).__name__}: {error}") from None
    except AttributeError as error:
        raise ValueError(f"cannot convert {type(step).__name__}: it is not fitted ({error})") from error


def _kind(step: Any) -> str:
    """The known class whose function this step has."""
    name, ancestors = type(step).__name__, type(step).__mro__
    known = next((kind for kind in ancestors if _key(kind) in _KNOWN), None)
    if known is None:
        supported = ", ".join(key.partition(".")[2] for key in (*TRANSFORMERS, *CLASSIFIERS))
        raise ValueError(
            f"cannot convert {_key(type(step))}. The steps that convert are pyRiemann's and scikit-learn's {supported}"
        )
    for owner in (step, *(kind for kind in ancestors if kind not in known.__mro__)):
        for attribute, value in vars(owner).items():
            # scikit-learn gives every subclass its own set_…_request methods.
            harmless = attribute in ("__init__", "__sklearn_tags__") or attribute.endswith("_request")
            is_method = callable(value) or (owner is not step and isinstance(value, property | classmethod))
            if is_method and not harmless and hasattr(known, attribute):
                raise ValueError(f"cannot convert {name}: it overrides {known.__name__}.{attribute}")
    return _key(known)


def _key(kind: type) -> str:
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
