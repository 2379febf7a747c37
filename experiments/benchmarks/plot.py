"""Draws the manual's plot of speed ratios from the recorded rows of the benchmarks."""

import re
from pathlib import Path

from matplotlib.figure import Figure

_ROOT = Path(__file__).parents[2]
_RECORD = _ROOT / "experiments/results/benchmarks/avx512-and-h100.md"
_SCHEMES = "gaussian", "achlioptas", "srht", "li", "count_sketch", "sparse_jl"
# For each panel, the record's section and the pattern that its inputs match.
_PANELS = {
    "Sparse rows, two CPU cores": ("Sparse rows", r"phishing_urls|imdb|\w+-like"),
    "Dense rows, two CPU cores": ("Dense rows", r"\d+ × \d+"),
    "Sparse rows, an H100": ("On a GPU", r"phishing_urls|url-like"),
}


def ratios_to_best_peer(section: str, inputs: str, scheme: str) -> list[float]:
    """One ratio for each input. The fastest peer gives the lowest."""
    text = _RECORD.read_text(encoding="utf-8").split(f"## {section}\n")[1].split("\n## ")[0]
    row = rf"^\| ({inputs}), {scheme} \|(?:[^|]*\|){{3}} ([\d.,]+)× \|"
    found = [(name, float(x.replace(",", ""))) for name, x in re.findall(row, text, re.M)]
    return list(dict(sorted(found, reverse=True)).values())


def main() -> None:
    figure = Figure((10, 2.8), layout="constrained")
    panels = figure.subplots(1, len(_PANELS), sharex=True, sharey=True)
    for axes, (title, (section, inputs)) in zip(panels, _PANELS.items(), strict=True):
        for scheme in _SCHEMES:
            ratios = ratios_to_best_peer(section, inputs, scheme)
            axes.scatter(ratios, [scheme] * len(ratios), color="C0", alpha=0.6)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.axvline(2, color="gray", linewidth=0.8, linestyle="--")
        axes.set(title=title, xscale="log", xlabel="The best peer's time ÷ ours")
    figure.savefig(_ROOT / "docs/figures/speed.png", dpi=110)


if __name__ == "__main__":
    main()
