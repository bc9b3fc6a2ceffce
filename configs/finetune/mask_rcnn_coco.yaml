# For GPUs: from the R50 Mask R-CNN of detectron2's new_baselines, trained on COCO for 400 epochs.
# Its batch norms keep their statistics. The context branch comes in over the warm-up.
_BASE_: ../base_finetune.yaml
MODEL:
  WEIGHTS: detectron2://new_baselines/mask_rcnn_R_50_FPN_400ep_LSJ/42019571/model_final_14d201.pkl
  FPN:
    NORM: FrozenBN
  RPN:
    CONV_DIMS: [-1, -1]
  ROI_BOX_HEAD:
    NUM_CONV: 4
    NUM_FC: 1
    NORM: FrozenBN
  ROI_MASK_HEAD:
    NORM: FrozenBN
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.0001
  WARMUP_ITERS: 200
OUTPUT_DIR: output/finetune_mask_rcnn_coco
