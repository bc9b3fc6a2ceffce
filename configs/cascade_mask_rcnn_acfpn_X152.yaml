# The model and recipe of detectron2's X-152-32x8d, with its 128 images a step scaled to 16.
_BASE_: cascade_mask_rcnn_acfpn_R50.yaml
MODEL:
  WEIGHTS: catalog://ImageNetPretrained/FAIR/X-152-32x8d-IN5k
  RESNETS:
    DEPTH: 152
    NUM_GROUPS: 32
    WIDTH_PER_GROUP: 8
    STRIDE_IN_1X1: False
    DEFORM_ON_PER_STAGE: [False, True, True, True]
  ROI_BOX_HEAD:
    NUM_CONV: 4
    NUM_FC: 1
    NORM: GN
  ROI_MASK_HEAD:
    NUM_CONV: 8
    NORM: GN
INPUT:
  MIN_SIZE_TRAIN: [640, 864]
  MIN_SIZE_TRAIN_SAMPLING: range
  MAX_SIZE_TRAIN: 1440
  CROP:
    ENABLED: True
SOLVER:
  STEPS: [280000, 360000]
  MAX_ITER: 400000
OUTPUT_DIR: output/cascade_mask_rcnn_acfpn_X152
