"""The GPU's fine-tuning config, against the network that detectron2's own LazyConfig builds."""

import pickle
from pathlib import Path

import detectron2
import pytest
import torch
from detectron2.config import LazyConfig, instantiate

from acfpn_d2 import Trainer, get_config
from acfpn_d2.checkpoint import load_for_training, read_weights

PACKAGE = Path(detectron2.__file__).parent
BASELINE = "new_baselines/mask_rcnn_R_50_FPN_400ep_LSJ"


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    """That network, with random weights and statistics, and its file as the zoo writes them."""
    torch.manual_seed(0)
    folders = [f for f in (PACKAGE / "model_zoo/configs", PACKAGE.parent / "configs") if f.is_dir()]
    if not folders:
        pytest.skip("this detectron2 came without its configs")
    lazy = LazyConfig.load(str(folders[0] / f"{BASELINE}.py")).model
    lazy.roi_heads.box_predictor.test_score_thresh = 0.0
    model = instantiate(lazy).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(2, 4)
        elif name.endswith(("running_mean", "bias")):
            tensor.normal_(std=0.1)
        elif "rpn_head" in name or "predictor" in name:
            tensor.normal_(std=0.3 * tensor[0].numel() ** -0.5)
    arrays = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    file = tmp_path_factory.mktemp("zoo") / "model_final.pkl"
    file.write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}))
    return model, file


def test_the_config_names_the_zoos_file():
    place = get_config("finetune/mask_rcnn_coco").MODEL.WEIGHTS.removeprefix(
        f"detectron2://{BASELINE}/"
    )
    assert f'"{BASELINE}": "{place}"' in (PACKAGE / "model_zoo/model_zoo.py").read_text()


@pytest.mark.parametrize("detector", ["mask", "faster"])
def test_ours_starts_with_its_outputs(zoo, detector):
    stock, file = zoo
    cfg = get_config(f"finetune/{detector}_rcnn_coco")
    cfg.MODEL.DEVICE, cfg.MODEL.PRECISION = "cpu", "float32"
    cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST, cfg.TEST.DETECTIONS_PER_IMAGE = 0.0, 10
    stock.roi_heads.box_predictor.test_topk_per_image = 10
    ours = Trainer.build_model(cfg).eval()
    load_for_training(ours, read_weights(str(file)))
    inputs = [{"image": torch.randint(256, (3, 32, 64))}]
    with torch.no_grad():
        actual, expected = (m.inference(inputs, do_postprocess=False)[0] for m in (ours, stock))
    assert len(expected) == 10 and expected.scores.std() > 1e-5
    assert actual.pred_classes.tolist() == expected.pred_classes.tolist()
    torch.testing.assert_close(actual.scores, expected.scores, rtol=1e-4, atol=0)
    torch.testing.assert_close(
        actual.pred_boxes.tensor, expected.pred_boxes.tensor, atol=1e-3, rtol=0
    )
    if detector == "mask":
        torch.testing.assert_close(actual.pred_masks, expected.pred_masks, atol=1e-5, rtol=0)
