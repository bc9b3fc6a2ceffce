"""A run's losses and AP by step, drawn from its metrics.json."""

import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from ..paths import atomic_write


def plot_progress(folder: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and needed only at a run's end

    series: dict[str, dict[int, float]] = defaultdict(dict)
    for line in (folder / "metrics.json").read_text().splitlines():
        with suppress(json.JSONDecodeError):  # a killed run may have left half a line
            values = json.loads(line)
            for name, value in values.items():  # a resumed run's step replaces the earlier one
                series[name][values["iteration"] + 1] = value

    panels = {
        "loss": [name for name in series if name.startswith(("total_loss", "loss"))],
        "AP": [name for name in series if name.endswith(("/AP", "/AP50"))],
    }
    panels = {title: sorted(names, reverse=True) for title, names in panels.items() if names}
    figure = Figure((6 * len(panels) or 6, 4), layout="constrained")
    for index, (title, names) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), index, xlabel="step", title=title)
        for name in names:
            steps, values = zip(*sorted(series[name].items()), strict=True)
            label = "/".join(name.split("/")[-2:]).replace("$", r"\$")
            axes.plot(steps, values, "o-" if len(steps) < 15 else "-", label=label, clip_on=False)
        axes.set_xlim(left=0)
        if title == "loss":
            axes.set_yscale("log")
        else:
            axes.set_ylim(0, 100)
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    with atomic_write(folder / "progress.png") as file:
        figure.savefig(file, format="png")
