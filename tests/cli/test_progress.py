import io
import sys
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from rich.console import Console

from geoattack.progress import progress_bar


@pytest.mark.parametrize(("terminal", "delay", "shown"), [(True, 0, True), (True, 600, False), (False, 0, False)])
def test_only_long_work_on_a_terminal_shows_a_bar(monkeypatch, terminal, delay, shown):
    stream = type("Stream", (io.StringIO,), {"isatty": lambda _: terminal})()
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")  # as in many CI logs
    with progress_bar("[bold]Working", delay) as progress:
        progress(3, 7)
        while shown and not stream.getvalue():
            time.sleep(0.01)
    written = stream.getvalue()
    assert ("[bold]Working" in written and "3/7" in written) if shown else not written


def test_a_notebook_gets_one_output_which_is_cleared(monkeypatch):
    handle = Mock()
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(DisplayHandle=lambda: handle, Pretty=str))
    with progress_bar("Working", 600) as progress:
        progress(3, 7)
    assert not handle.method_calls
    with progress_bar("Working", 0) as progress:
        progress(3, 7)
    (table,), text = handle.display.call_args.args, io.StringIO()
    Console(file=text, force_jupyter=False).print(table)
    assert "3/7" in text.getvalue() and hasattr(table, "_repr_mimebundle_")
    handle.update.assert_called_once_with("")
