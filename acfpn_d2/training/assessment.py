"""``acfpn eval``: score one model or two on a dataset, into a folder of its own."""

import logging
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..checkpoint import Weights
from ..data.catalog import Provenance, registered_dataset
from ..errors import InputError
from ..evaluation.analysis import TASK_NAMES, Analysis, verdict
from ..evaluation.evaluator import RESULTS_FILE, collecting_outcomes
from ..evaluation.report import write_report
from ..modeling.detectors import head_setting
from ..paths import atomic_write, make_folder, path_end, require_free
from .plan import Plan, resolve
from .request import Request
from .scores import SCORES_FILE, as_json, what_is_scored
from .trainer import Trainer

logger = logging.getLogger(__name__)

_UNLABELLED = "has no labelled objects to score. Use `acfpn predict`."


def assess(
    request: Request, output: Path, rival: str | None = None, threshold: float | None = None
) -> Path:
    """Returns the report. Until the models are scored, ``output`` stays empty.

    Args:
        request: to score ``MODEL.WEIGHTS`` on one dataset.
        rival: a second checkpoint, scored under the same typed settings.
        threshold: to count errors at, in place of each model's best.
    """
    require_free(output, "--output")
    with tempfile.TemporaryDirectory() as scratch:
        plans = [_plan(request, {"OUTPUT_DIR": f"{scratch}/model"}, threshold)]
        if rival:  # the request's config describes the first checkpoint
            typed = {"OUTPUT_DIR": f"{scratch}/rival", "MODEL.WEIGHTS": rival}
            plans.append(_plan(replace(request, config=""), typed, threshold))
        make_folder(output, "--output")
        models = [_analyse(plan, threshold) for plan in plans]
        if rival and models[0].name == models[1].name:
            for model, plan in zip(models, plans, strict=True):
                model.name = path_end(plan.cfg.MODEL.WEIGHTS, 3)

        content = _described(plans[0], models[0])
        if rival:
            content["compared"] = _described(plans[1], models[1]) | {"lead": _leads(*models)}
        try:
            with atomic_write(output / SCORES_FILE) as file:
                file.write(as_json(content).encode())
            shutil.copy(next(Path(scratch, "model").rglob(RESULTS_FILE)), output)
            return write_report(output, *models)
        except OSError as error:
            raise InputError(f"--output {output} can't be written: {error.strerror}.") from error


def _plan(request: Request, typed: Mapping[str, Any], threshold: float | None) -> Plan:
    plan = resolve(replace(request, typed={**request.typed, **typed}))
    (name,) = plan.cfg.DATASETS.TEST
    dataset = registered_dataset(name)
    if dataset and all(one.crowd for one in dataset.annotations()):
        raise InputError(f"{name} {_UNLABELLED}")
    lowest = head_setting(plan.cfg, "SCORE_THRESH_TEST")
    if threshold is not None and not lowest <= threshold <= 1:
        raise InputError(
            f"The threshold is {threshold}, but must be from {lowest}, the lowest score that the "
            "model reports, to 1."
        )
    return plan


def _analyse(plan: Plan, threshold: float | None) -> Analysis:
    cfg, weights, (name,) = plan.cfg, plan.weights, plan.cfg.DATASETS.TEST
    assert weights is not None
    model = Trainer.trained_model(cfg, weights)
    with collecting_outcomes() as outcomes:
        (Trainer.test_with_TTA if cfg.TEST.AUG.ENABLED else Trainer.test)(cfg, model)
    if name not in outcomes:
        raise InputError(f"{name} {_UNLABELLED}")
    seen = _was_trained_on(weights, plan.datasets[name])
    analysis = Analysis(
        outcomes[name], weights.source, chosen=threshold, stored=weights.threshold, seen=seen
    )
    logger.info(analysis.summary())
    return analysis


def _was_trained_on(weights: Weights, data: Provenance) -> bool:
    trained = [
        weights.datasets.get(name, {}) for name in weights.settings.get("DATASETS.TRAIN", ())
    ]
    keys = data.keys() & {"fingerprint", "labels"}  # a copy of the labels, or the same ones mended
    return any(one.get(key) == data[key] for one in trained for key in keys)


def _described(plan: Plan, model: Analysis) -> dict[str, Any]:
    assert plan.weights is not None
    scored = what_is_scored(plan.cfg, plan.datasets, plan.weights.source, plan.weights.steps_done)
    return {**model.outcome.results, "scored": scored, "analysis": model.as_json()}


def _leads(model: Analysis, rival: Analysis) -> dict[str, Any]:
    leads = {}
    for task, lead in model.lead_over(rival).items():
        leads[task] = {"AP": lead.value, "interval": lead.interval, "verdict": verdict(lead)}
        ends = " ({:+.1f} to {:+.1f})".format(*lead.interval) if lead.interval else ""
        logger.info(
            f"{TASK_NAMES[task]} of {model.name} less that of {rival.name}: "
            f"{lead.value:+.1f}{ends}, {verdict(lead)}"
        )
    return leads
