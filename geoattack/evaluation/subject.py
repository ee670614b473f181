"""What an evaluation works on: a model that has the last word, a model to attack, and labels as indices."""

import warnings
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geoattack.attacks.inputs import as_labels, as_optional_labels, class_positions, fitted_classes
from geoattack.attacks.per_sample import indices, refuse
from geoattack.kernels.precision import working_dtype
from geoattack.models.converters import convert, is_convertible
from geoattack.models.converters.estimators import convert_pipeline, is_pipeline
from geoattack.models.pipeline.model import ConvertedPipeline

_CHUNK = 512


class Subject(NamedTuple):
    judge: Any  # the user's model, or for a pipeline a callable that gives its predictions
    surrogate: Any  # the same model, or its conversion
    labels: Tensor | None  # int64 indices of the model's outputs
    classes: list[str] | None


def prepare(model: Any, x: Tensor, y: Any) -> Subject:
    """A pipeline that cannot be converted, or whose conversion errs on the samples `x`, is a ValueError."""
    judge = surrogate = model
    if is_pipeline(model):
        surrogate = convert_pipeline(model)
        judge = PipelineJudge(model, surrogate)
        judge.check(x)
    elif is_convertible(model):
        with suppress(ValueError):  # a torch model with a part that we do not know is attacked as it is
            surrogate = convert(model)
    classes = fitted_classes(surrogate if is_pipeline(model) else model)
    if is_pipeline(model) and y is not None:  # scikit-learn knows no indices, so an unknown number is a mistake
        labels: Tensor | None = as_labels(class_positions(y, classes or []), x)
    else:
        labels = as_optional_labels(y, x, False, model)
    return Subject(judge, surrogate, labels, None if classes is None else [str(name) for name in classes])


class PipelineJudge:
    """The conversion's scores, with the class that the original predicts put first. NaN where the original fails."""

    samples_interact = False

    def __init__(self, original: Any, conversion: ConvertedPipeline) -> None:
        self.original, self.conversion = original, conversion

    def __call__(self, x: Tensor) -> Tensor:
        scores, predicted = self._scores(x), self._predict_what_it_can(x)
        overruled = indices((predicted >= 0) & (scores.argmax(1) != predicted))
        top = scores[overruled].amax(1)
        scores[overruled, predicted[overruled]] = top.nextafter(torch.full_like(top, torch.inf))
        return scores.masked_fill((predicted < 0)[:, None], torch.nan).to(x.device)

    def check(self, x: Tensor) -> None:
        """Raise unless both predict alike on x, apart from ties that rounding decides."""
        if not len(x):
            return
        scores = torch.cat([self._scores(part) for part in x.split(_CHUNK)])
        refuse(
            ~scores.isfinite(),
            "has no finite score in this pipeline. The usual cause is a covariance that is not positive definite, as "
            'after an average reference: estimate it with shrinkage, such as Covariances("oas")',
        )
        predicted = torch.cat([self._predict(part) for part in x.split(_CHUNK)])
        gap = scores.amax(1) - scores.gather(1, predicted[:, None])[:, 0]
        if not len(rows := indices(gap > 0)):
            return
        epsilon = max(torch.finfo(dtype).eps for dtype in (x.dtype, self.conversion.precision.dtype))
        # Scaling the input by a few ulps makes the conversion round afresh.
        afresh = torch.stack([self._scores(x[rows].double() * (1 - ulps * epsilon)) for ulps in (0, 4)])
        noise = (afresh - scores[rows]).abs().amax((0, 2))
        gap[rows] -= 10 * noise + epsilon**0.5 * (scores.amax(1) - scores.amin(1)).median()
        refuse(
            gap > 0,
            f"gets one class from this {type(self.original).__name__} and another from its conversion, by more than "
            "rounding. A step computes something other than we know: please report the pipeline and its versions",
        )

    @torch.no_grad()
    def _scores(self, x: Tensor) -> Tensor:
        return self.conversion(x.cpu())

    def _predict(self, x: Tensor) -> Tensor:
        points = x.detach().to("cpu", working_dtype(x.dtype), copy=True)  # a scaler may work in place
        return torch.from_numpy(
            class_positions(self.original.predict(points.numpy()), self.conversion.classes_.tolist())
        )

    def _predict_what_it_can(self, x: Tensor) -> Tensor:
        """−1 for each point that the original rejects."""
        try:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of the NaN that it then rejects
                return self._predict(x)
        except ValueError:  # NumPy's LinAlgError is one
            if len(x) <= 1:
                return torch.full((len(x),), -1)
            return torch.cat([self._predict_what_it_can(half) for half in x.chunk(2)])
