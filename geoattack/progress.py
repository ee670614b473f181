"""A progress bar for terminals and notebooks. Logs get none, and neither does work that ends quickly."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Timer

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

Callback = Callable[[int, int], object]  # given the units done and their total


@contextmanager
def progress_bar(description: str, delay: float = 2.0) -> Iterator[Callback]:
    """Yield a callback(done, total) that moves a bar on stderr. It shows after `delay` seconds, and goes at the end."""
    console = Console(stderr=True)
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        *(BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()),
        console=console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=3600,  # a batch may take minutes
        redirect_stdout=sys.stdout.isatty(),  # printed lines go above the bar, unless they are bound for a file
    )
    task = bar.add_task(description, total=None)

    def update(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)

    if console.is_jupyter:
        yield from _in_notebook(bar, update, delay)
    elif sys.stderr.isatty() and not console.is_dumb_terminal:
        timer = Timer(delay, bar.start)
        timer.start()
        try:
            yield update
        finally:
            timer.cancel()
            timer.join()
            bar.stop()
    else:
        yield lambda done, total: None


def _in_notebook(bar: Progress, update: Callback, delay: float) -> Iterator[Callback]:
    """Rich's live display needs ipywidgets there, which a plain output that is replaced does not."""
    from IPython.display import DisplayHandle, Pretty

    handle, due, shown = DisplayHandle(), time.monotonic() + delay, False

    def draw(done: int, total: int) -> None:
        nonlocal due, shown
        update(done, total)
        if time.monotonic() >= due:
            (handle.update if shown else handle.display)(bar.make_tasks_table(bar.tasks))
            due, shown = time.monotonic() + 0.5, True

    try:
        yield draw
    finally:
        if shown:
            handle.update(Pretty(""))
