"""What may differ when a run is resumed."""

from collections.abc import Mapping

from ..checkpoint import Weights
from ..config import Draft, Origin
from ..config.roles import OnResume, role_of
from ..data.catalog import Provenance
from ..errors import InputError
from .schedule import LENGTH, STEP_COUNTS


def changes_on_resume(
    draft: Draft, checkpoint: Weights, datasets: Mapping[str, Provenance], epochs: float | None
) -> list[str]:
    """Refuse changes that the run can't take or that nobody meant, and describe the others."""
    folder, length = draft.cfg.OUTPUT_DIR, draft.cfg.SOLVER.MAX_ITER
    new_run = f"start a new run from MODEL.WEIGHTS {checkpoint.source} in another OUTPUT_DIR"
    if not checkpoint.is_ours or "trainer" not in checkpoint.extras:
        raise InputError(
            f"{folder} already holds a run, which this trainer didn't save and so can't resume "
            f"exactly. You can {new_run}."
        )
    if (done := checkpoint.steps_done) > length:
        raise InputError(f"{LENGTH} is {length}, but in {folder}, {done} steps are done.")

    before, now = checkpoint.settings, draft.values()
    differing = [key for key in now if key in before and now[key] != before[key]]
    fixed = [key for key in differing if role_of(key).on_resume == OnResume.FIXED]
    changed = [key for key in differing if role_of(key).on_resume == OnResume.REPORTED]
    if "MODEL.WEIGHTS" in differing and draft.origin("MODEL.WEIGHTS") == Origin.TYPED:
        fixed.append("MODEL.WEIGHTS")  # they would not be loaded

    def lines(keys: list[str]) -> str:
        return "".join(f"\n  {key} was {before[key]}, and is now {now[key]}" for key in keys)

    if fixed:
        raise InputError(
            f"{folder} already holds a run, which can't go on with these changes:{lines(fixed)}\n"
            f"Use the run's values, or {new_run}."
        )
    # A forgotten override would put the run back on the file's value.
    meant = {key for key in changed if draft.origin(key) >= Origin.RUN}
    if LENGTH in meant or (LENGTH in changed and epochs is not None):
        meant.update(STEP_COUNTS)
    if stray := [key for key in changed if key not in meant]:
        raise InputError(
            f"The config differs from that of the run in {folder}:{lines(stray)}\n"
            "To change a value, give it on the command line. To keep the run's, leave out "
            "--config-file."
        )
    edited = [
        f"the labels or images of {name}"
        for name, earlier in checkpoint.datasets.items()
        if name in datasets and datasets[name]["fingerprint"] != earlier["fingerprint"]
    ]
    return [f"{key} {now[key]} (was {before[key]})" for key in changed] + edited
