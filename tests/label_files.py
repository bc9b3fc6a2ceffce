"""A ``CocoFile``'s objects as each tool would export them. Every writer returns what to read."""

import base64
import csv
import json
import shutil
from pathlib import Path
from xml.sax.saxutils import escape, quoteattr

import yaml

from .support import HEIGHT, WIDTH


def images_of(coco, folder, only=None):
    """Copies the images. Yields each one's file, and its objects' names, boxes and points."""
    folder.mkdir(parents=True, exist_ok=True)
    names = {one["id"]: one["name"] for one in coco.categories}
    for image in coco.images:
        if only is None or image["id"] in only:
            copy = Path(shutil.copy(coco.folder / "images" / image["file_name"], folder))
            objects = [one for one in coco.annotations if one["image_id"] == image["id"]]
            yield copy, [(names[one["category_id"]], one["bbox"], _points(one)) for one in objects]


def _points(annotation):
    flat = annotation["segmentation"][0]
    return [list(point) for point in zip(flat[::2], flat[1::2], strict=True)]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1), "utf-8")
    return path


def yolo_labels(coco, images, labels, polygons=False, only=None):
    names = [one["name"] for one in coco.categories]
    for image, objects in images_of(coco, images, only):
        lines = []
        for name, (x, y, w, h), points in objects:
            pairs = points if polygons else [(x + w / 2, y + h / 2), (w, h)]
            shares = " ".join(f"{u / WIDTH:.6f} {v / HEIGHT:.6f}" for u, v in pairs)
            lines.append(f"{names.index(name)} {shares}\n")
        if lines:
            write(labels / f"{image.stem}.txt", "".join(lines))
    return names


def yolo_yaml(coco, folder):
    names = yolo_labels(coco, folder / "images/all", folder / "labels/all", polygons=True)
    content = {"path": ".", "train": "images/all", "names": dict(enumerate(names))}
    return write(folder / "data.yaml", yaml.dump(content))


def yolo_classes(coco, folder):
    write(
        folder / "classes.txt", "\n".join(yolo_labels(coco, folder / "images", folder / "labels"))
    )
    return folder


def darknet(coco, folder):
    """As CVAT's YOLO 1.1."""
    names = yolo_labels(coco, folder / "obj_train_data", folder / "obj_train_data")
    listed = (f"data/obj_train_data/{image['file_name']}\n" for image in coco.images)
    write(folder / "train.txt", "".join(listed))
    write(folder / "obj.names", "\n".join(names) + "\n")
    return folder


def voc(coco, folder, only=None, beside=False):
    for image, objects in images_of(coco, folder / ("" if beside else "JPEGImages"), only):
        lines = ["<annotation>", f"<filename>{image.name}</filename>"]
        lines.append(f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>")
        for name, (x, y, w, h), _ in objects:
            sides = {"xmin": x + 1, "ymin": y + 1, "xmax": x + w, "ymax": y + h}
            box = "".join(f"<{side}>{value}</{side}>" for side, value in sides.items())
            named = f"<name>{escape(name)}</name><difficult>0</difficult>"
            lines.append(f"<object>{named}<bndbox>{box}</bndbox></object>")
        file = folder / ("" if beside else "Annotations") / f"{image.stem}.xml"
        write(file, "\n".join([*lines, "</annotation>"]))
    return folder


def labelme(coco, folder, embedded=False):
    for image, objects in images_of(coco, folder):
        shapes = [
            {"label": name, "points": points, "group_id": None} for name, _, points in objects
        ]
        data = base64.b64encode(image.read_bytes()).decode() if embedded else None
        size = {"imageHeight": HEIGHT, "imageWidth": WIDTH}
        content = {"shapes": shapes, "imagePath": image.name, "imageData": data, **size}
        write(image.with_suffix(".json"), content)
        if embedded:
            image.unlink()
    return folder


def labelme_embedded(coco, folder):
    return labelme(coco, folder, embedded=True)


def _via_entries(coco, folder):
    for image, objects in images_of(coco, folder):
        regions = []
        for name, _, points in objects:
            xs, ys = zip(*points, strict=True)
            shape = {"name": "polygon", "all_points_x": xs, "all_points_y": ys}
            regions.append({"shape_attributes": shape, "region_attributes": {"animal": name}})
        yield {"filename": image.name, "size": 1, "regions": regions, "file_attributes": {}}


def via_1(coco, folder):
    entries = ({**e, "regions": dict(enumerate(e["regions"]))} for e in _via_entries(coco, folder))
    return write(folder / "via_region_data.json", {f"{e['filename']}1": e for e in entries})


def via_2_project(coco, folder):
    entries = {f"{entry['filename']}1": entry for entry in _via_entries(coco, folder)}
    return write(folder / "project.json", {"_via_settings": {}, "_via_img_metadata": entries})


def via_csv(coco, folder):
    rows = [["#filename", "file_size", "region_shape_attributes", "region_attributes"]]
    for entry in _via_entries(coco, folder):
        cells = [map(json.dumps, region.values()) for region in entry["regions"]]
        rows += [[entry["filename"], 1, *some] for some in cells or [("{}", "{}")]]
    with (folder / "via.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return folder / "via.csv"


def cvat(coco, folder):
    labels = "".join(f"<label><name>{escape(c['name'])}</name></label>" for c in coco.categories)
    lines = ["<annotations>", f"<meta><task><labels>{labels}</labels></task></meta>"]
    for image, objects in images_of(coco, folder / "images"):
        lines.append(f'<image name="{image.name}" width="{WIDTH}" height="{HEIGHT}">')
        for name, _, points in objects:
            text = ";".join(f"{x},{y}" for x, y in points)
            lines.append(f'<polygon label={quoteattr(name)} points="{text}"/>')
        lines.append("</image>")
    write(folder / "annotations.xml", "\n".join([*lines, "</annotations>"]))
    return folder


def label_studio(coco, folder):
    tasks, size = [], {"original_width": WIDTH, "original_height": HEIGHT}
    for image, objects in images_of(coco, folder / "images"):
        results = []
        for name, _, points in objects:
            shares = [[100 * x / WIDTH, 100 * y / HEIGHT] for x, y in points]
            results.append({**size, "value": {"points": shares, "polygonlabels": [name]}})
        data = {"image": f"/data/upload/3/0a1b2c3d-{image.name}"}
        tasks.append({"id": len(tasks) + 1, "annotations": [{"result": results}], "data": data})
    return write(folder / "project-3.json", tasks)


def coco_json(coco, folder, only=None, name="_annotations.coco.json"):
    kept = {image.name for image, _ in images_of(coco, folder, only)}
    images = [image for image in coco.images if image["file_name"] in kept]
    objects = [one for one in coco.annotations if only is None or one["image_id"] in only]
    return write(folder / name, {**coco.content(), "images": images, "annotations": objects})


WITH_MASKS = [coco_json, yolo_yaml, labelme, labelme_embedded, via_1, via_2_project, via_csv]
WITH_MASKS += [cvat, label_studio]
WRITERS = [*WITH_MASKS, yolo_classes, darknet, voc]
