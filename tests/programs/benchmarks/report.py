"""Samples as a Markdown table, and as plots."""

import math
from statistics import median

from tests.programs.benchmarks.cases import RECOVERY, SIZES, STORELESS, US
from tests.programs.benchmarks.launchers import PATIENCE


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.4g}" if 9 < value < 11 else f"{value:.3g}"


def spread(values):
    if math.inf in values:
        return f"not within {PATIENCE}"
    return f"{figure(median(values))} ({figure(min(values))} to {figure(max(values))})"


def table(samples):
    rows = ["| Work | Unit | trio-replica | Peers |", "|---|---|---|---|"]
    for (work, unit), systems in samples.items():
        peers = [
            f"{system}: {spread(values)}" for system, values in systems.items() if system != US
        ]
        rows.append(f"| {work} | {unit} | {spread(systems[US])} | {'; '.join(peers)} |")
    return "\n".join(rows)


def plot(samples, folder):
    """Draw whichever of the two were measured."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    for name, draw, needs, height in (
        ("recovery", draw_recovery, (RECOVERY, "s"), 2.4),
        ("scaling", draw_scaling, (f"Assembly, {SIZES[0]} workers", "ms"), 3.2),
    ):
        if needs in samples:
            picture = Figure(figsize=(8, height), layout="constrained")
            draw(samples, picture)
            with rc_context({"svg.fonttype": "none"}):
                picture.savefig(folder / f"{name}.svg")


def draw_recovery(samples, picture):
    runs = sorted(samples[RECOVERY, "s"].items(), key=lambda item: -median(item[1]))
    names = {US: f"{US} --warm", STORELESS: "the same, without the store", "without `--warm`": US}
    axes = picture.subplots()
    for system, seconds in runs:
        middle = median(seconds)
        bar = axes.barh(
            names.get(system, system),
            middle,
            xerr=[[middle - min(seconds)], [max(seconds) - middle]],
            color="C0" if system in names else "0.7",
        )
        axes.bar_label(bar, [f"{figure(middle)} s"], padding=4)
    axes.set(xlabel="seconds from kill -9 until the next training step")
    axes.margins(x=0.1)


def draw_scaling(samples, picture):
    works = ("Assembly", "One loss until all know")
    for axes, work in zip(picture.subplots(1, 2, sharey=True), works, strict=True):
        for system in (US, "bare trio"):
            runs = [samples[f"{work}, {size:,} workers", "ms"][system] for size in SIZES]
            low, middle, high = (
                [pick(ms) / size for ms, size in zip(runs, SIZES, strict=True)]
                for pick in (min, median, max)
            )
            axes.plot(SIZES, middle, marker="o", label=system)
            axes.fill_between(SIZES, low, high, alpha=0.2)
        axes.set(title=work, xlabel="workers", xscale="log")
        axes.set_xticks(SIZES, [f"{size:,}" for size in SIZES])
        axes.minorticks_off()
    picture.axes[0].set(ylabel="milliseconds per worker", ylim=(0, None))
    picture.axes[1].legend()
