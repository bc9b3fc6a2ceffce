"""A detection's mask as COCO's polygons, as not every labelling tool imports RLE."""

import contourpy
import numpy as np
import shapely

_TOLERANCE = 0.08  # cells of the mask, by which a simplified outline may stray


def mask_as_polygons(mask: np.ndarray, box: np.ndarray) -> list[list[float]]:
    """Where (M, M) probabilities over a box (left, top, right, bottom) pass one half.

    It is traced at its own size, so a huge object takes no longer than a small one.
    """
    cell = (box[2:] - box[:2]) / mask.shape[::-1]
    tracer = contourpy.contour_generator(z=np.pad(mask, 1), fill_type="OuterOffset")
    polygons = []
    for points, starts in zip(*tracer.filled(0.5, 2), strict=True):
        rings = [_simplified(ring) for ring in np.split(points, starts[1:-1])]
        outline, *holes = (box[:2] + (ring - 0.5) * cell for ring in rings)
        if ring_area(outline) >= 1:
            for hole in (hole for hole in holes if ring_area(hole) >= 1):
                outline = _with_hole(outline, hole)
            polygons.append(outline.round(2).ravel().tolist())
    return polygons


def _simplified(ring: np.ndarray) -> np.ndarray:
    """Of a ring that ends in its first point, and without that end."""
    line = shapely.simplify(shapely.linestrings(ring), _TOLERANCE, preserve_topology=False)
    return shapely.get_coordinates(line)[:-1]


def ring_area(ring: np.ndarray) -> float:
    return shapely.Polygon(ring).area if len(ring) > 2 else 0


def _with_hole(outline: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """COCO's polygons have no holes, so the outline goes in and out by a slit of no width."""
    distances = np.linalg.norm(outline[:, None] - hole, axis=2)
    out, inner = np.unravel_index(distances.argmin(), distances.shape)
    return np.concatenate([outline[: out + 1], hole[inner:], hole[: inner + 1], outline[out:]])
