"""From the detections of overlapping tiles to each object once, and whole.

A *view* is one tile's detection. Two views are of one object if their boxes agree in the area that
both tiles see. Views from one tile never are, which keeps touching neighbours apart.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.tiling import FITTING, OVERLAP, Tile
from .detections import Detections

_AT_A_SEAM = 0.03  # of a tile's side. Models stop a little short of an image's edge
_AGREEING, _DUPLICATE = 0.6, 0.5  # IoU
_INSIDE = 0.7  # of a piece's area
_SAME_SIDE = 0.1  # of an object's extent: pieces that end so near to its side share that side
_UNFINISHED = 0.75  # on the score of a piece whose rest no tile has found


@dataclass(frozen=True)
class _Views:
    """A row for each view, or for each object. Boxes and sides are left, top, right and bottom.

    Attributes:
        sources: its place among all the tiles' detections.
        frames: the box of its tile, or around its tiles.
        spans, finer: of its level, and of the one below. The finest has 0 there.
        cut: the sides on which it reaches a seam, and so may go on.
    """

    sources: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    tiles: np.ndarray
    frames: np.ndarray
    spans: np.ndarray
    finer: np.ndarray
    cut: np.ndarray

    @classmethod
    def of(cls, found: Detections, tiles: Sequence[Tile], owners: np.ndarray) -> "_Views":
        table = [(*tile.corners, tile.span, tile.finer) for tile in tiles]
        rows = np.array(table, float)[owners]
        boxes, frames, (spans, finer) = found.boxes.double().numpy(), rows[:, :4], rows[:, 4:].T
        is_seam = frames != (0, 0, *found.size[::-1])
        cut = is_seam & (abs(boxes - frames) < _AT_A_SEAM * spans[:, None])
        own = np.arange(len(found)), boxes, found.scores.numpy(), found.classes.numpy()
        return cls(*own, owners, frames, spans, finer, cut)

    def __getitem__(self, which: np.ndarray) -> "_Views":
        return _Views(*(column[which] for column in vars(self).values()))

    @property
    def lengths(self) -> np.ndarray:
        return _sides(self.boxes).max(axis=1, initial=0)

    def agreement(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The IoU of pairs, within the area that both see."""
        seen = _common(self.frames[a], self.frames[b])
        return _iou(_common(self.boxes[a], seen), _common(self.boxes[b], seen))


def worth_joining(found: Detections, tile: Tile, threshold: float) -> Tensor:
    """Which of a tile's detections may come out, or be a piece of one that does."""
    views = _Views.of(found, [tile], np.zeros(len(found), int))
    # The next tile sees all of a sliver, and the finer level all of a short object.
    is_thin = np.tile(_sides(views.boxes), 2) < (OVERLAP - _AT_A_SEAM) * tile.span
    is_sliver, is_short = (views.cut & is_thin).any(axis=1), views.lengths <= FITTING * tile.finer
    may_pass = views.cut.any(axis=1) | (views.scores > threshold)
    return torch.from_numpy(may_pass & ~is_sliver & ~is_short)


def join(parts: Sequence[Detections], tiles: Sequence[Tile], size: tuple[int, int]) -> Detections:
    """``parts`` has each tile's detections, in the pixels of the image of this ``size``."""
    found = Detections.concatenated(parts, size)
    views = _Views.of(found, tiles, np.repeat(np.arange(len(parts)), list(map(len, parts))))
    objects, pieces = _objects(views, _group(views))
    pairs = _overlapping(objects)
    scores = _without_duplicates(objects, _credible_scores(objects, *pairs), *pairs)

    result = found[torch.from_numpy(objects.sources)]
    result.boxes[:], result.scores[:] = torch.from_numpy(objects.boxes), torch.from_numpy(scores)
    for place, members in pieces.items():
        own = found[torch.from_numpy(members)]
        if result.masks is not None:
            result.masks[place] = _stitched_mask(own, views.frames[members], objects.boxes[place])
        if (points := own.others.get("pred_keypoints")) is not None:
            surest = points[..., 2].argmax(dim=0)
            result.others["pred_keypoints"][place] = points[surest, torch.arange(len(surest))]
    order = np.argsort(-scores, kind="stable")
    return result[torch.from_numpy(order[scores[order] > 0])]


def _group(views: _Views) -> list[np.ndarray]:
    """The views of each object on one level. The surest agreements are followed first."""
    a, b = _overlapping(views)
    alike = (a < b) & (views.finer[a] == views.finer[b])
    a, b = a[alike], b[alike]
    agreement = views.agreement(a, b)
    order = np.argsort(-agreement * np.sqrt(views.scores[a] * views.scores[b]), kind="stable")
    order = order[agreement[order] > _AGREEING]

    group_of = [{tile: view} for view, tile in enumerate(views.tiles.tolist())]
    for one, other in zip(a[order].tolist(), b[order].tolist(), strict=True):
        small, large = sorted((group_of[one], group_of[other]), key=len)
        if small.keys().isdisjoint(large):
            large.update(small)
            for view in small.values():
                group_of[view] = large
    groups = {id(group): group for group in group_of}
    return [np.array(list(group.values())) for group in groups.values()]


def _objects(views: _Views, groups: list[np.ndarray]) -> tuple[_Views, dict[int, np.ndarray]]:
    """Each group's best whole view, or else its pieces' sum. And by object, those pieces."""
    is_whole, areas = ~views.cut.any(axis=1), _area(views.boxes)
    merit = np.where(is_whole, views.scores, -1 / (areas + 1))
    objects = views[np.array([group[merit[group].argmax()] for group in groups], int)]
    pieces = {}
    for place, group in enumerate(groups):
        if len(group) == 1 or is_whole[group].any():
            continue
        own, pieces[place] = views[group], group
        objects.boxes[place], objects.frames[place] = _around(own.boxes), _around(own.frames)
        objects.scores[place] = np.average(own.scores, weights=areas[group] ** 2)
        near = _SAME_SIDE * np.tile(_sides(objects.boxes[[place]]), 2)
        shares_side = abs(own.boxes - objects.boxes[place]) <= near
        objects.cut[place] = ~(shares_side & ~own.cut).any(axis=0)
        # The outermost of several guesses at a side would make the box too large.
        votes = shares_side & (~own.cut | objects.cut[place])
        weights = votes * own.scores[:, None] + 1e-9
        objects.boxes[place] = np.average(own.boxes, axis=0, weights=weights)
    return objects, pieces


def _credible_scores(objects: _Views, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Lower for what another tile had a better sight of. 0 drops an object."""
    # A coarse level counts for what is too long for the finer one, or else as far as that agrees.
    scores, support = objects.scores, np.zeros_like(objects.scores)
    is_below = (objects.finer[a] == objects.spans[b]) & (objects.finer[b] < objects.finer[a])
    agrees = is_below & (objects.agreement(a, b) > _AGREEING)
    np.maximum.at(support, a[agrees], scores[b[agrees]])
    scores = np.where(objects.lengths <= objects.finer, np.minimum(scores, support), scores)
    scores[objects.cut.any(axis=1)] *= _UNFINISHED
    return scores


def _without_duplicates(
    objects: _Views, scores: np.ndarray, a: np.ndarray, b: np.ndarray
) -> np.ndarray:
    """0 for an object that a better one of another tile repeats, or holds as its piece."""
    own, other = objects.boxes[a], objects.boxes[b]
    is_piece = objects.cut.any(axis=1)[a] & (_area(_common(own, other)) > _INSIDE * _area(own))
    is_better = (scores[b] > scores[a]) | ((scores[b] == scores[a]) & (b < a))
    is_repeated = is_piece | (_iou(own, other) > _DUPLICATE)
    scores = scores.copy()
    scores[a[is_repeated & is_better & (objects.tiles[a] != objects.tiles[b])]] = 0
    return scores


def _stitched_mask(pieces: Detections, frames: np.ndarray, box: np.ndarray) -> Tensor:
    """Over ``box``. At each place, a piece counts by how far inside its tile that is."""
    assert pieces.masks is not None
    side = pieces.masks.shape[-1]
    steps = (np.arange(side) + 0.5) / side
    places = box[:2] + np.stack(np.meshgrid(steps, steps), axis=-1) * (box[2:] - box[:2])
    own, frames = pieces.boxes.numpy()[:, None, None], frames[:, None, None]
    grid = 2 * (places - own[..., :2]) / (own[..., 2:] - own[..., :2]) - 1
    masks = pieces.masks[:, None].double()
    values = F.grid_sample(
        masks, torch.from_numpy(grid), padding_mode="border", align_corners=False
    )
    values = values[:, 0].numpy() * (abs(grid) <= 1).all(axis=-1)
    depth = np.minimum(places - frames[..., :2], frames[..., 2:] - places).min(axis=-1).clip(min=0)
    return torch.from_numpy((values * depth).sum(axis=0) / (depth.sum(axis=0) + 1e-9))


def _overlapping(views: _Views) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of one class, both ways round. All pairs of 20,000 boxes would take gigabytes."""
    shapes = shapely.box(*views.boxes.T)
    a, b = shapely.STRtree(shapes).query(shapes)
    alike = (a != b) & (views.classes[a] == views.classes[b])
    return a[alike], b[alike]


def _common(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.c_[np.maximum(a[:, :2], b[:, :2]), np.minimum(a[:, 2:], b[:, 2:])]


def _around(boxes: np.ndarray) -> np.ndarray:
    return np.r_[boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)]


def _iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    common = _area(_common(a, b))
    return common / (_area(a) + _area(b) - common + 1e-9)


def _sides(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).clip(min=0)


def _area(boxes: np.ndarray) -> np.ndarray:
    return _sides(boxes).prod(axis=1)
