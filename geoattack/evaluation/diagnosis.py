"""Says what an evaluation noticed about the model, and what it did about it."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from geoattack.evaluation.batch import DRAWS
from geoattack.evaluation.jobs import Arrays

_FINDINGS = {
    "detached": "The model's output is detached from its input, so only the gradient-free search could attack it. "
    "That search is weaker: the true robust accuracy may be lower.",
    "misleading": "The gradient-free search fooled samples that gradients could not, so the model's gradients are "
    "masked. It was run on every remaining sample; the true robust accuracy may still be lower.",
    "random": f"The model is random. Attacks followed the mean of {DRAWS} draws, and an example counts if it fooled "
    "one fresh draw.",
    "coupled": "The model's samples interact, as under batch statistics in eval mode. Batches were attacked and scored "
    "whole, so the figures depend on their size and order.",
    "probabilities": "The model returns probabilities, not logits, so their logarithm was attacked.",
}


def diagnose(arrays: Arrays, counts: Mapping[str, int], x: Tensor) -> list[str]:
    notes = [note for finding, note in _FINDINGS.items() if counts.get(finding)]
    total, logits = len(x), arrays["clean_logits"]
    if stalled := int((arrays.get("stalled", False) & arrays["correct"]).sum()):
        notes.append(
            f"{stalled} of {total} samples had a zero or NaN gradient. Any that gradients did not fool were also "
            "attacked by the gradient-free search."
        )
    if disagreeing := int(arrays["disagrees"].sum()) * (not counts.get("random")):
        notes.append(
            f"On {disagreeing} of {total} clean samples, the model on our kernels and the model as given disagree: its "
            "rounding decides them. The model as given had the last word."
        )
    leads = np.nan_to_num(logits - logits.max(1, keepdims=True))
    # Each class by its own size, or one that is masked far below the rest would make them all look still.
    if total > 1 and (np.ptp(leads, axis=0) <= 1e-3 * np.abs(leads).max(0)).all() and (x != x[:1]).any():
        notes.append(
            f"The model's output is all but constant on this data, whose largest value is {x.abs().max():.3g}, so its "
            "robustness means nothing. Check the unit: most EEG models expect µV, and MNE gives volts."
        )
    return notes
