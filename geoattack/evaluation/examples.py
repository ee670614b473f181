"""One named attack on a whole data set, in batches that can be resumed and shared."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from geoattack.attacks.inputs import require_choice
from geoattack.attacks.named import ATTACKS
from geoattack.attacks.per_sample import samples_from
from geoattack.attacks.readouts import tangent_readout
from geoattack.attacks.victim import borrow
from geoattack.evaluation.jobs import Arrays, Folder, run_jobs
from geoattack.evaluation.subject import Subject
from geoattack.progress import Callback


def find_examples(
    subject: Subject,
    x: Tensor,
    attack: str,
    eps: float,
    *,
    output: str,
    seed: int,
    batch_size: int,
    progress: Callback,
    resume: Folder,
    identity: str,
    distributed: bool,
    **options: Any,
) -> Arrays:
    """The examples "x_adv", and the "clean_predictions" and "predictions" of the model as the user gave it.

    `options` go to the attack. `identity` digests the subject, x and every setting.
    """
    require_choice("attack", attack, ATTACKS)
    readout, count = tangent_readout(output, options["c"]), math.ceil(len(x) / batch_size)
    edges = [len(x) * number // count for number in range(count + 1)]  # even, as batch statistics need

    def predict(points: Tensor, draw: int) -> np.ndarray:
        with borrow(subject.judge, points, draw, redirect=False) as judge, torch.no_grad():
            judge.readout = readout or judge.readout
            return judge(judge.x).argmax(1).cpu().numpy()

    def work(number: int) -> Arrays:
        rows, draw = slice(*edges[number : number + 2]), seed * 1_000_003 + edges[number]
        labels = None if subject.labels is None else subject.labels[rows]
        with samples_from(rows.start), borrow(subject.surrogate, x[rows], draw) as victim:
            victim.readout = readout or victim.readout
            x_adv = ATTACKS[attack](victim, x[rows], labels, eps, seed=draw, **options)
        return {
            "x_adv": x_adv.numpy(),
            "clean_predictions": predict(x[rows], draw),
            "predictions": predict(x_adv, draw),
        }

    arrays: Arrays = {}
    for number, part in run_jobs(count, work, resume, identity, distributed):
        for name, values in part.items():
            if name not in arrays:
                arrays[name] = np.empty((len(x), *values.shape[1:]), values.dtype)
            arrays[name][edges[number] : edges[number + 1]] = values
        progress(edges[number + 1], len(x))
    return arrays
