"""Adversarial attacks and robustness verdicts for models on curved spaces."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from geoattack import data as data
    from geoattack import models as models
    from geoattack.attacks.named import agsm as agsm
    from geoattack.attacks.named import fgsm as fgsm
    from geoattack.attacks.named import pagd as pagd
    from geoattack.attacks.named import pgd as pgd
    from geoattack.attacks.named import rpgd as rpgd
    from geoattack.attacks.named import spd_rpgd_attack as spd_rpgd_attack
    from geoattack.attacks.nearest import min_distance as min_distance
    from geoattack.attacks.retrieval import retrieval_objective as retrieval_objective
    from geoattack.evaluation.certificates import certify as certify
    from geoattack.evaluation.pages.traces import plot_recording as plot_recording
    from geoattack.evaluation.report import Report as Report
    from geoattack.evaluation.retrieval import evaluate_retrieval as evaluate_retrieval
    from geoattack.evaluation.retrieval_report import RetrievalReport as RetrievalReport
    from geoattack.evaluation.verdict import evaluate as evaluate
    from geoattack.geometry import lorentz as lorentz
    from geoattack.geometry import poincare as poincare
    from geoattack.geometry import spd as spd
    from geoattack.geometry.radial import radial_angular as radial_angular
    from geoattack.kernels.dispatch import backend as backend
    from geoattack.training import train as train

__version__ = "0.1.0"

# Names load on first use, so that the build, which generates C++ from our formulas, needs no torch.
_MODULES = {"data": "data", "models": "models", **{name: f"geometry.{name}" for name in ("lorentz", "poincare", "spd")}}
_MEMBERS = {
    **dict.fromkeys(["agsm", "fgsm", "pagd", "pgd", "rpgd", "spd_rpgd_attack"], "attacks.named"),
    "radial_angular": "geometry.radial",
    "min_distance": "attacks.nearest",
    "retrieval_objective": "attacks.retrieval",
    "evaluate_retrieval": "evaluation.retrieval",
    "RetrievalReport": "evaluation.retrieval_report",
    "certify": "evaluation.certificates",
    "evaluate": "evaluation.verdict",
    "Report": "evaluation.report",
    "plot_recording": "evaluation.pages.traces",
    "train": "training",
    "backend": "kernels.dispatch",
}
__all__ = sorted([*_MODULES, *_MEMBERS])


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'geoattack' has no attribute {name!r}")
    module = import_module(f"geoattack.{_MODULES.get(name) or _MEMBERS[name]}")
    globals()[name] = module if name in _MODULES else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
