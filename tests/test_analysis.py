"""The report's figures, against the scorer and against cases that are counted by hand."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from acfpn_d2.evaluation.analysis import verdict
from acfpn_d2.evaluation.error_costs import KINDS, error_costs
from acfpn_d2.evaluation.outcome import Outcome
from acfpn_d2.evaluation.resampling import estimate, resampled_ap
from acfpn_d2.evaluation.scoring import score
from acfpn_d2.evaluation.suspects import find_suspects
from acfpn_d2.evaluation.thresholds import best_threshold, class_counts_at, confusion, counts_at
from benchmarks.label_errors import caught, outcome_of
from benchmarks.report import uneven_images
from benchmarks.scoring import generate, with_pycocotools


def scene(labels, found, images=1):
    """From (class, left[, crowd]) and (class, left, score). Boxes are 10 by 10, in one row."""

    def row(kind, left):
        return {"image_id": 0, "category_id": kind, "bbox": [left, 0, 10, 10], "area": 100}

    truth = {
        "images": [{"id": i, "width": 9000, "height": 10} for i in range(images)],
        "categories": [{"id": kind, "name": str(kind)} for kind in range(2)],
        "annotations": [row(*one[:2]) | {"iscrowd": len(one) > 2} for one in labels],
    }
    return truth, [row(kind, left) | {"score": sureness} for kind, left, sureness in found]


@pytest.mark.parametrize("task", ["bbox", "segm"])
def test_the_matches_are_pycocotools_and_give_the_scorers_ap(task):
    truth, rows = generate(12)  # with crowds, tied scores and classes without labels
    scored = {name: score(truth, rows, name) for name in ("bbox", task)}
    outcome = Outcome.of("", truth, rows, 0, scored, {})
    ap = resampled_ap(outcome, task, np.ones((1, 12), int))
    assert ap == pytest.approx([100 * scored[task].stats[0]], abs=1e-9)

    reference, matches = with_pycocotools(truth, rows, task), outcome.matches[task]
    whole = [one for one in reference.evalImgs if one and one["aRng"] == [0, 1e10]]
    assert matches.ignored.any() and sum(len(one["dtIds"]) for one in whole) == len(rows)
    for one in whole:
        columns, ignored = np.array(one["dtIds"], int) - 1, one["dtIgnore"].astype(bool)
        assert (matches.ignored[:, columns] == ignored).all()
        assert (matches.label[:, columns] + 1 == np.where(ignored, 0, one["dtMatches"])).all()


@given(st.lists(st.integers(0, 3), min_size=6, max_size=6).filter(any), st.integers(0, 99))
def test_a_resampled_ap_is_that_of_the_set_with_those_copies(copies, seed):
    truth, rows = uneven_images(6, 3, np.random.default_rng(seed))
    crowd = truth["annotations"][0]
    truth["annotations"].append(crowd | {"iscrowd": 1, "bbox": [0, 0, 300, 500]})
    drawn = list(enumerate(np.repeat(range(6), copies).tolist()))

    def copied(records, key):
        return [one | {key: new} for new, old in drawn for one in records if one[key] == old]

    images, labels = copied(truth["images"], "id"), copied(truth["annotations"], "image_id")
    whole = truth | {"images": images, "annotations": labels}
    expected = 100 * score(whole, copied(rows, "image_id"), "bbox").stats[0]
    actual = resampled_ap(outcome_of(truth, rows), "bbox", np.array([copies]))
    assert actual == pytest.approx([expected], abs=1e-9)


def test_the_interval_is_as_wide_as_fresh_sets_differ():
    rng = np.random.default_rng(0)
    outcomes = [outcome_of(*uneven_images(40, 2, rng)) for _ in range(40)]
    spread = np.std([one.results["bbox"]["AP"] for one in outcomes])
    widths = [np.ptp(estimate(one, "bbox").interval) for one in outcomes[:5]]
    assert np.mean(widths) == pytest.approx(2 * 1.96 * spread, rel=0.3)
    assert estimate(outcome_of(*uneven_images(4, 1, rng)), "bbox").interval is None


def test_a_comparison_is_paired():
    rng = np.random.default_rng(0)
    truth, rows = uneven_images(60, 2, rng)
    model = estimate(outcome_of(truth, rows), "bbox")
    blind = estimate(outcome_of(truth, [r for i, r in enumerate(rows) if i % 26]), "bbox")
    shaken = [row | {"score": row["score"] + rng.normal(0, 0.01)} for row in rows]
    assert blind.interval[0] < model.value < blind.interval[1]  # apart, the two seem alike
    assert verdict(model.minus(blind)) == verdict(blind.minus(model)) == "beyond the noise"
    assert verdict(model.minus(estimate(outcome_of(truth, shaken), "bbox"))) == "within the noise"
    assert verdict(model.minus(model)) == "within the noise"


def test_the_best_threshold_is_in_the_middle_of_the_best_gap():
    labels = [(0, 20 * i) for i in range(20)]
    found = [(0, 20 * i, 0.905 if i < 14 else 0.3) for i in range(20)]
    found += [(0, 1000 + 20 * i, 0.695) for i in range(24)]
    outcome = outcome_of(*scene(labels, found))
    assert best_threshold(outcome) == 0.8
    assert (counts_at(outcome, 0.8), counts_at(outcome, 0.2)) == ((14, 0, 6), (20, 24, 0))
    assert counts_at(outcome, 0.8).f1 == pytest.approx(100 * 28 / 34)
    assert best_threshold(outcome_of(*scene(labels[:19], found))) is None
    assert best_threshold(outcome_of(*scene(labels, found[:9]))) is None
    assert best_threshold(outcome_of(*scene(labels, []))) is None


def test_the_confusion_of_a_counted_case():
    labels = [(0, 0), (0, 20), (1, 40), (1, 60), (0, 80, "crowd")]
    found = [(0, 0, 0.9), (1, 1, 0.8), (1, 20, 0.9), (1, 21, 0.8), (1, 40, 0.2), (0, 80, 0.9)]
    assert confusion(outcome_of(*scene(labels, found)), 0.5).tolist() == [
        [1, 1, 0],
        [0, 0, 2],
        [0, 2, 0],
    ]


@given(st.floats(0, 1))
def test_the_confusion_adds_up_to_the_counts(threshold):
    outcome = outcome_of(*generate(3))
    matrix = confusion(outcome, threshold)
    true, false, missed = np.transpose(class_counts_at(outcome, threshold))
    assert (matrix.diagonal()[:-1] == true).all()
    assert (matrix.sum(0)[:-1] == true + false).all() and (
        matrix.sum(1)[:-1] == true + missed
    ).all()


@pytest.mark.parametrize(
    ("kind", "error", "mended_labels", "mended"),
    [
        ("class", [(1, 40, 0.9)], 4, [(0, 40, 0.9)]),
        ("place", [(0, 45, 0.9), (0, 35, 0.85)], 4, [(0, 40, 0.9)]),
        ("place", [(0, 5, 0.9)], 4, []),  # its label is found already
        ("both", [(1, 5, 0.9)], 4, []),
        ("duplicate", [(0, 1, 0.7)], 4, []),
        ("background", [(0, 49, 0.9)], 4, []),
        ("missed", [], 3, []),
    ],
)
def test_an_error_costs_what_its_mending_gains(kind, error, mended_labels, mended):
    labels = [(0, 0), (0, 20), (1, 100), (0, 40)]
    right = [(0, 0, 0.8), (0, 20, 0.6), (1, 100, 0.5)]
    outcome = outcome_of(*scene(labels, right + error))
    after = outcome_of(*scene(labels[:mended_labels], right + mended))
    gain = after.results["bbox"]["AP50"] - outcome.results["bbox"]["AP50"]
    costs = error_costs(outcome)
    assert gain > 1 and costs[kind] == pytest.approx((len(error) or 1, gain))
    others = {name for name in KINDS if costs[name] != (0, 0)} - {kind}
    assert others == (set() if mended or kind == "missed" else {"missed"})


def test_a_model_that_finds_nothing_loses_all_to_misses():
    outcome = outcome_of(*scene([(0, 0), (1, 20)], []))
    assert outcome.results["bbox"]["AP"] == 0
    assert error_costs(outcome) == dict.fromkeys(KINDS, (0, 0)) | {"missed": (2, 100)}
    assert find_suspects(outcome) == []


def test_each_kind_of_label_error_is_named_and_a_right_label_is_not():
    labels = [(0, 20 * i) for i in range(60)] + [(0, 2000, "crowd")]
    found = [(0, 20 * i, 0.9) for i in range(60)] + [(0, 2000, 0.99), (0, 200.5, 0.6)]
    truth, rows = scene(labels, found)
    part = rows[0] | {"bbox": [0, 0, 4, 10], "score": 0.8}
    assert find_suspects(outcome_of(truth, [*rows, part])) == []
    labels[1], labels[2], labels[3] = (1, 20), (0, 43), (0, 3000)
    suspects = find_suspects(outcome_of(*scene(labels, found)))
    assert [(one.problem, one.label, one.detection) for one in suspects] == [
        ("wrong class", 1, 1),
        ("missing object", -1, 3),
        ("loose box", 2, 2),
        ("no object", 3, -1),
    ]


def test_a_common_fault_does_not_bury_a_rare_one():
    found = [(1, 0, 0.8)] + [(0, 20 * i, 0.99) for i in range(1, 100)]
    problems = [one.problem for one in find_suspects(outcome_of(*scene([(0, 0)], found)))]
    assert len(problems) == 100 and "wrong class" in problems[:10]


def test_planted_errors_come_before_a_good_models_own():
    rng = np.random.default_rng(0)
    truth, _ = uneven_images(100, 3, rng)
    rows = []
    for label in truth["annotations"]:
        box = np.array(label["bbox"])
        for spread, low, high in ((0.02, 0.8, 1), (0.3, 0.05, 0.6)):
            moved = box + rng.normal(0, spread, 4).clip(-0.9) * np.tile(box[2:], 2)
            rows.append(label | {"bbox": moved.tolist(), "score": rng.uniform(low, high)})
    assert len(find_suspects(outcome_of(truth, rows))) > 30
    assert min(len(caught(truth, rows, seed)) for seed in range(3)) >= 18
