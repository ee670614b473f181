"""The README's code and the quick examples run, and the manual's links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

import geoattack as ga

ROOT = Path(__file__).parents[1]


def test_the_readmes_code_writes_a_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL):
        exec(block, {})
    report = ga.Report.load("results")
    assert report.clean_accuracy > 0.8 > report.robust_accuracy[0] >= report.certified_accuracy[0] > 0.5
    assert Path("results/report.html").exists()


def test_the_recording_example_plots(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(ROOT / "examples" / "recording.py")
    assert names["before"] != names["after"] and Path("recording.png").exists()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
