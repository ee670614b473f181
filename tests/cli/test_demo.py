import re
from pathlib import Path

import pytest

import geoattack as ga


@pytest.fixture
def _blank_pages():
    """Here they are drawn."""


def test_every_attack_of_the_demo_costs_accuracy_and_its_report_agrees(run):
    output = run("demo --out shown")
    accuracies = [float(number) for number in re.findall(r"([\d.]+)%", output)]
    for clean, *attacked in (accuracies[:4], accuracies[4:]):
        assert clean > 80 and len(attacked) >= 3 and max(attacked) < clean - 10
    assert "Back end: " in output
    assert "<img" in Path("shown/report.html").read_text("utf-8") and list(Path("shown/figures").glob("*.pdf"))
    report = ga.Report.load("shown")
    assert round(100 * report.clean_accuracy, 1) == accuracies[0]
    assert 100 * report.robust_accuracy[report.eps.index(0.5)] <= accuracies[2] + 0.05
