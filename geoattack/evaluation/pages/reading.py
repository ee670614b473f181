"""What the page and the figures of a classifier's report agree on."""

from functools import cached_property

import numpy as np

from geoattack.evaluation.pages.wording import budget, in_levels
from geoattack.evaluation.report import Report


class Reading:
    def __init__(self, report: Report) -> None:
        self.report, self.targeted = report, report.settings["targeted"]
        self.levels = report.settings["kind"] == "images" and in_levels(report.eps, report.norm)
        self.columns: list[int] = np.unique(report.eps, return_index=True)[1].tolist()  # by rising budget, each once
        self.clean, self.robust = report.clean_accuracy, report.robust_accuracy
        self.certified, self.intervals = report.certified_accuracy, report.intervals
        # Where one budget must stand for all: the first that costs half of the accuracy, or else the largest.
        self.focus = next((i for i in self.columns if self.robust[i] < self.clean / 2), self.columns[-1])
        self.measure = "Share kept from the target" if self.targeted else "Accuracy"

    def budget(self, column: int) -> str:
        return budget(self.report.eps[column], self.levels)

    @cached_property
    def fooled(self) -> np.ndarray:
        """The samples that are right when clean and fall within the largest budget."""
        return np.flatnonzero(self.report.arrays["correct"] & ~self.report.arrays["robust"][:, self.columns[-1]])
