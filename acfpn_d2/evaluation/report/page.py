"""The report as one HTML file, which has no script and loads nothing."""

import math
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import jinja2
import numpy as np

from ... import __version__
from .. import thresholds
from ..analysis import TASK_NAMES, Analysis, verdict
from . import pictures, tables
from .naming import Names

_CURVES = {0: "0.5", 5: "0.75", 8: "0.9"}  # by their places among the scorer's IoUs


def render(model: Analysis, rival: Analysis | None, names: Names) -> str:
    outcome = model.outcome
    worst = pictures.worst_images(model)
    crops = [(one, pictures.crop(outcome, one)) for one in model.suspects[: pictures.CROPS]]
    pictures.fill([*(one.picture for one in worst), *(one for _, one in crops)], outcome, names)

    return _template().render(
        version=__version__,
        model=model,
        rival=rival,
        models=[model, rival] if rival else [model],
        names=names,
        task_names=TASK_NAMES,
        thresholds=tables.threshold_rows(model),
        fewest=(thresholds.FEWEST_OBJECTS, thresholds.FEWEST_FOUND),
        classes=tables.class_rows(model, rival),
        confusion=tables.confusion_table(model),
        worst=worst,
        crops=crops,
    )


@cache
def _template() -> jinja2.Template:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(figure=_figure, grouped="{:,}".format, line=_line, verdict=verdict)
    templates.globals.update(mean_curves=_mean_curves, threshold_curves=_threshold_curves)
    return templates.get_template("report.html")


def _figure(value: float | None, sign: str = "") -> str:
    if value is None or math.isnan(value):
        return "\N{EN DASH}"
    return f"{round(value, 1) + 0.0:{sign}.1f}".replace("-", "\N{MINUS SIGN}")


def _line(ys: Iterable[float], xs: Iterable[float] | None = None) -> str:
    """An SVG polyline in a square of 100, from values in 0..1. ``xs`` default to even steps."""
    ys = list(ys)
    xs = np.linspace(0, 1, len(ys)) if xs is None else xs
    points = ((x, y) for x, y in zip(xs, ys, strict=True) if not math.isnan(y))
    return " ".join(f"{100 * x:.3g},{100 - 100 * y:.3g}" for x, y in points)


def _mean_curves(model: Analysis) -> dict[str, str]:
    curves = model.outcome.curves["bbox"]
    mean = curves[:, :, curves[0, 0] >= 0].mean(2)
    return {f"IoU {iou}": _line(mean[place]) for place, iou in _CURVES.items()}


def _threshold_curves(model: Analysis) -> dict[str, str]:
    counts = thresholds.sweep(model.outcome)
    return {
        name: _line([getattr(one, name.lower()) / 100 for one in counts.values()], counts)
        for name in ("F1", "Precision", "Recall")
    }
