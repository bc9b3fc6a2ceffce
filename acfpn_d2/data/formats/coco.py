"""COCO's JSON."""

import json
from pathlib import Path

from ...errors import InputError
from ..records import Record, Records
from .cvat import as_cvat_means_it

# Keys of `info` in the labels that `acfpn predict` writes.
MODEL_LABELLED, IMAGE_ROOT = "model_labelled", "image_root"


def read(records: Records, file: str) -> None:
    try:
        content = json.loads(records.bytes_of(file))
    except ValueError as error:
        raise InputError(f"{file} is not valid JSON in UTF-8: {error}.") from None
    except OSError as error:
        raise InputError(f"{file} can't be read: {error.strerror}.") from None

    def listed(name: str, required: bool) -> list[Record]:
        found = (content.get(name) if isinstance(content, dict) else None) or []
        well_formed = isinstance(found, list) and all(isinstance(one, dict) for one in found)
        if not well_formed or (required and not found):
            raise InputError(
                f'{file} has no list of "{name}" records. Export the labels in COCO\'s format.'
            )
        return found

    records.listing, records.is_coco_json = Path(file), True
    records.images, records.categories = listed("images", True), listed("categories", True)
    if "annotations" not in content and (near := [k for k in content if "annot" in k.lower()]):
        raise InputError(f'{file} has "{near[0]}" but no "annotations". Rename that key.')
    records.annotations = [as_cvat_means_it(one) for one in listed("annotations", False)]
    if isinstance(info := content.get("info"), dict) and info.get(MODEL_LABELLED):
        records.warnings.add(
            "its labels are model-labelled",
            "Until a person has corrected them, they teach a model's errors, and a score on them "
            "tells only how well two models agree.",
        )
        records.likely_root = (Path(file).resolve().parent / str(info.get(IMAGE_ROOT))).resolve()
