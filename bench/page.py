"""Writes docs/performance.md and its chart from bench/results."""

import json
from pathlib import Path

from matplotlib.figure import Figure

from bench.harness import FALLBACK, OURS
from bench.record import FOLDER

DOCS = Path(__file__).parents[1] / "docs"
SECTIONS = {
    "spd": "SPD matrices",
    "evaluation": "Whole evaluations",
    "pipelines": "pyRiemann pipelines",
    "hyperbolic": "Hyperbolic operations",
    "attacks": "Image attacks",
    "resnet": "Poincaré ResNet",
    "retrieval": "Retrieval",
}
FLOORS = {"resnet", "retrieval"}  # measured beside simpler work, not beside a peer that does the same
INTRODUCTION = """# Performance

Each row is the median time of one piece of work, and each peer's time divided by ours in the same run. A ratio
**in bold** is a loss. Work is in float32 unless it says otherwise, and every result is checked.

`make bench` prints the ratios. `make bench OPTIONS=--record` keeps them in `bench/results`, from which
`make performance` writes this page. The real data sets need `GEOATTACK_DATA`. `OPTIONS='-m "not slow"'` leaves out the
peers that take minutes. Timings on a shared virtual machine vary by about a fifth from run to run.

![Speed beside the fastest peer](images/performance.png)
"""


def duration(seconds):
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def ratio(value, floor):
    text = f"{value:.0f}×" if value >= 10 else f"{value:.1f}×" if value >= 1.5 else f"{value:.2f}×"
    return f"**{text}**" if value < 0.95 and not floor else text


def table(section, entries):
    peers = list(dict.fromkeys(name for times in entries.values() for name in times if name != OURS))
    floor = section in FLOORS
    lines = [f"\n### {SECTIONS[section]}\n"]
    if floor:
        lines.append("The comparison here is with simpler work, so a ratio of 0.5 means twice its cost.\n")
    lines += [f"| Work | Ours | {' | '.join(peers)} |", "| --- " * (2 + len(peers)) + "|"]
    for work, times in entries.items():
        cells = [ratio(times[peer] / times[OURS], floor) if peer in times else "" for peer in peers]
        lines.append(f"| {work} | {duration(times[OURS])} | {' | '.join(cells)} |")
    return lines


def chart(axes, results):
    sections = [section for section in SECTIONS if section in results["seconds"] and section not in FLOORS]
    for row, section in enumerate(sections):
        others = [
            ([t for name, t in times.items() if name not in (OURS, FALLBACK)], times[OURS])
            for times in results["seconds"][section].values()
        ]
        ratios = [min(peers) / ours for peers, ours in others if peers]
        axes.scatter(ratios, [row] * len(ratios), c=["C0" if r >= 1 else "C3" for r in ratios], alpha=0.6)
    axes.axvline(1, color="grey")
    axes.set_yticks(range(len(sections)), [SECTIONS[section] for section in sections])
    axes.set(xscale="log", xlabel="fastest peer's time ÷ ours, for each benchmark", title=results["machine"])
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.invert_yaxis()


def main():
    machines = [json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))]
    lines, figure = [INTRODUCTION.rstrip()], Figure(figsize=(8, 2.8 * len(machines)), layout="constrained")
    if not any("triton" in results["backend"] for results in machines):
        lines.append("\nNo GPU has been measured.")
    for axes, results in zip(figure.subplots(len(machines), squeeze=False)[:, 0], machines, strict=True):
        versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
        lines.append(f"\n## {results['machine']}\n\nBack end: {results['backend']}. Versions: {versions}.")
        for section in SECTIONS:
            if section in results["seconds"]:
                lines += table(section, results["seconds"][section])
        chart(axes, results)
    (DOCS / "performance.md").write_text("\n".join(lines) + "\n")
    figure.savefig(DOCS / "images" / "performance.png", dpi=100)


if __name__ == "__main__":
    main()
