"""A report's figures and its page. Matplotlib and Jinja2 are imported only when something is drawn."""

import os
import warnings
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING

from geoattack.files import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from geoattack.evaluation.pages.document import Page


class Illustrated(ABC):
    """What every kind of report can do once it says what is on its page."""

    @abstractmethod
    def _page(self) -> "Page": ...

    def figures(self) -> "dict[str, Figure]":
        """New Matplotlib figures, by name. Only those that apply to this report are there."""
        return self._page().figures()

    def save_figures(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write each figure as PDF and as PNG, and return the paths."""
        return self._page().save_figures(Path(folder))

    def to_html(self) -> str:
        """One self-contained page, with no script and no external request."""
        return self._page().html(standalone=True)

    def _repr_html_(self) -> str:
        return self._page().html(standalone=False)

    def _write(self, path: Path, text: str, page_path: Path, page: bool) -> None:
        """Write the numbers, last, whatever becomes of the page. An earlier report's page never stays beside them."""
        failure: BaseException | None = None
        with replacing(path) as numbers:
            numbers.write_text(text, encoding="utf-8", errors="backslashreplace")  # which JSON reads back
            try:
                if page:
                    with replacing(page_path) as temporary:
                        temporary.write_text(self.to_html(), encoding="utf-8")
            except (Exception, KeyboardInterrupt) as error:
                failure = error
            if failure or not page:
                page_path.unlink(missing_ok=True)
        if isinstance(failure, KeyboardInterrupt):
            raise failure
        if failure:
            warnings.warn(f"{path} is saved, but {page_path.name} is not: {failure!r}", RuntimeWarning, stacklevel=3)
