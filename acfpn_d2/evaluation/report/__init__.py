"""An evaluation's files for people: ``report.html`` and ``suspects.csv``."""

from pathlib import Path

from ...paths import atomic_write
from ...spreadsheet import write_csv
from ..analysis import Analysis
from .naming import Names
from .tables import suspect_rows

REPORT, SUSPECTS = "report.html", "suspects.csv"


def write_report(folder: Path, model: Analysis, rival: Analysis | None = None) -> Path:
    from .page import render  # with jinja2, which nothing else needs

    names = Names(model.outcome)
    write_csv(folder / SUSPECTS, suspect_rows(model, names))
    with atomic_write(folder / REPORT) as file:
        file.write(render(model, rival, names).encode(errors="backslashreplace"))
    return folder / REPORT
