"""What is on the page of a retrieval report."""

import base64
import io
import math
import textwrap
from collections.abc import Iterator
from functools import partial
from itertools import cycle

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from geoattack.evaluation import paper
from geoattack.evaluation.pages.canvas import BLUE, GREEN, INK, ORANGE, PURPLE, RED, budget_axes, canvas, whiskers
from geoattack.evaluation.pages.document import Card, Cell, Page, Plot, Section, Table
from geoattack.evaluation.pages.wording import budget, in_levels, norm_name, percent, plain, span
from geoattack.evaluation.retrieval_report import RetrievalReport, Row


class Layout:
    """Headlines and figures are for the smallest cut-off, and the largest budget where there is room for only one."""

    def __init__(self, report: RetrievalReport) -> None:
        self.report, self.clean = report, report.row("clean")
        self.budgets = sorted({row.eps for row in report.rows[1:]}) or [0.0]
        self.levels, self.k = in_levels(self.budgets, report.settings["norm"]), min(self.clean.recall["text_to_image"])
        self.strongest = [row for row in report.rows if row.movement and row.eps == self.budgets[-1]]

    def page(self) -> Page:
        report = self.report
        return Page(
            title="Robustness of image-text retrieval",
            subject=f"{report.images:,} images and {report.captions:,} captions, "
            f"attacks on the images within {norm_name(report.settings['norm'])} distance ε",
            verdict=self._verdict(),
            headlines=list(self._headlines()),
            notes=[],
            sections=[*self._recalls(), *self._movement(), *self._captions()],
            settings={name.replace("_", " "): value for name, value in report.settings.items()},
        )

    def _budget(self, eps: float) -> str:
        return budget(eps, self.levels)

    def _name(self, row: Row) -> str:
        return row.name.upper() if row.movement else row.name

    def _heading(self, row: Row) -> Cell:
        return Cell(self._name(row), "" if row is self.clean else self._budget(row.eps))

    def _verdict(self) -> str:
        before, after = (
            [percent(by_k[self.k].value) for by_k in row.robust.values()] for row in (self.clean, self.report.rows[-1])
        )
        start = f"On clean images, R@{self.k} is {before[0]} from text to image and {before[1]} from image to text"
        if not self.budgets[-1]:
            return f"{start}; with no attack at a budget above 0, this says nothing about robustness."
        return f"{start}; under attack at {self._budget(self.budgets[-1])} it is at most {after[0]} and {after[1]}."

    def _headlines(self) -> Iterator[tuple[str, Cell]]:
        for direction in self.clean.robust:
            for state, row in (("clean", self.clean), ("attacked", self.report.rows[-1])):
                value, *interval = row.robust[direction][self.k]
                label = f"{_words(direction)}, {state}"
                yield label, Cell(percent(value), f"R@{self.k}, 95% CI {span(interval)}")

    def _recalls(self) -> Iterator[Section]:
        text = (
            "A query counts if it succeeds both clean and attacked. A caption must also find its image when that "
            "image alone is attacked. The worst case counts the queries that withstand every attack up to its budget. "
            "These are upper bounds, with 95% intervals: a stronger attack may do more harm."
        )
        plots = [Plot(name, f"{_words(name)} recall", partial(self._curve, name)) for name in self.clean.robust]
        yield Section("Robust recall", text, plots, tables=[self._table("robust")])
        text = "The AGSM paper's measure."
        if any(row.name == "radial shift" for row in self.report.rows):
            text += " The radial and angular rows give the embeddings only that part of FGSM's shift."
        yield Section("Recall with every image attacked", text, tables=[self._table("recall")])

    def _table(self, part: str) -> Table:
        columns = [(direction, k) for direction, by_k in self.clean.recall.items() for k in by_k]
        rows = [
            [self._heading(row), *(Cell(percent(f.value), span(f[1:])) for f in (recalls[d][k] for d, k in columns))]
            for row in self.report.rows
            if (recalls := getattr(row, part))
        ]
        return Table("", ["Attack", *(f"{_words(direction)} R@{k}" for direction, k in columns)], rows)

    def _curve(self, direction: str) -> Figure:
        figure, axes = canvas(4.4, 3.6, title=_words(direction), ylabel=f"Robust R@{self.k}")
        attacked = [row for row in self.report.rows[1:] if row.robust]
        looks = cycle(zip((BLUE, GREEN, ORANGE, PURPLE), "os^v", strict=True))
        for name, (colour, marker) in zip(dict.fromkeys(row.name for row in attacked), looks, strict=False):
            rows = [self.clean, *(row for row in attacked if row.name == name)]
            eps, figures = [row.eps for row in rows], np.array([row.robust[direction][self.k] for row in rows])
            if name == "worst case":
                errors = whiskers(figures[:, 0], figures[:, 1:])
                axes.errorbar(eps, figures[:, 0], errors, color=INK, ls="--", lw=1, capsize=2, label=name)
            else:
                axes.plot(eps, figures[:, 0], color=colour, marker=marker, ms=4, label=name.upper())
        budget_axes(axes, self.budgets, self.budgets[-1] or 1.0, self.levels)
        axes.set_xlabel(f"Budget ε ({norm_name(self.report.settings['norm'])} distance)")
        if attacked:
            figure.legend(loc="outside lower center", ncols=3)
        return figure

    def _movement(self) -> Iterator[Section]:
        def cell(mean: paper.Figure) -> Cell:
            return Cell(f"{mean.value:.3g}", "" if math.isnan(mean.low) else f"{mean.low:.3g} to {mean.high:.3g}")

        if rows := [
            [self._heading(row), *map(cell, row.movement.values())] for row in self.report.rows if row.movement
        ]:
            text = "Means over the images. The radial and angular parts are lengths in the tangent space at the origin."
            table = Table("", ["Attack", "Distance moved", "Radial", "Angular"], rows)
            plot = Plot("shifts", "The radial and angular shift under each attack", self._shifts)
            yield Section("How far the embeddings move", text, [plot], tables=[table])

    def _shifts(self) -> Figure:
        figure, axes = canvas(5.4, 2.8, ylabel=f"Mean shift at {self._budget(self.budgets[-1])}")
        places = np.arange(len(self.strongest))
        for part, offset, colour in (("radial", -0.17, BLUE), ("angular", 0.17, RED)):
            means = np.array([row.movement[part] for row in self.strongest])
            errors = np.nan_to_num(whiskers(means[:, 0], means[:, 1:]))
            axes.bar(places + offset, means[:, 0], 0.32, yerr=errors, color=colour, error_kw={"lw": 1}, label=part)
        axes.set_xticks(places, [self._name(row) for row in self.strongest])
        axes.set_xlim(-0.7, len(places) - 0.3)
        axes.grid(axis="y")
        figure.legend(loc="outside lower center", ncols=2)
        return figure

    def _lines(self, index: int) -> list[tuple[str, str, bool]]:
        tops = [(self._name(row), *row.top_captions[index]) for row in (self.clean, *self.strongest)]
        return [(f"{name}: {'its own' if own else 'wrong'}", text, own) for name, text, own in tops]

    def _captions(self) -> Iterator[Section]:
        report = self.report
        pictures = [("", f"data:image/jpeg;base64,{thumbnail}") for thumbnail in report.thumbnails]
        if cards := [Card(name, "", pictures[i : i + 1], self._lines(i)) for i, name in enumerate(report.examples)]:
            text = f"Each image's nearest caption, clean and under each attack at {self._budget(self.budgets[-1])}."
            yield Section("Retrieved captions", text, [Plot("captions", "", self._gallery, on_page=False)], cards)

    def _gallery(self, most: int = 8) -> Figure:
        count = min(len(self.report.examples), most)
        figure = Figure((6.5, 1.6 * count))
        for index, (left, right) in enumerate(figure.subplots(count, 2, squeeze=False, width_ratios=[1, 3.2])):
            left.set_axis_off()
            right.set_axis_off()
            if self.report.thumbnails:
                left.imshow(Image.open(io.BytesIO(base64.b64decode(self.report.thumbnails[index])), formats=["JPEG"]))
            else:
                left.text(0.5, 0.5, plain(self.report.examples[index], 20), size=8, ha="center")
            for place, (label, text, own) in enumerate(self._lines(index)):
                style = {"y": 0.9 - 0.2 * place, "size": 7.5, "va": "center", "in_layout": False}
                right.text(0, s=label, color=BLUE if own else RED, **style)
                right.text(0.2, s=textwrap.fill(plain(text), 62, max_lines=2, placeholder="…"), **style)
        return figure


def _words(direction: str) -> str:
    return direction.replace("_", " ").capitalize()
