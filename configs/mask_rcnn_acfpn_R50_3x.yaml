# detectron2's 3x recipe, with scale jitter.
_BASE_: mask_rcnn_acfpn_R50.yaml
INPUT:
  MIN_SIZE_TRAIN: [640, 672, 704, 736, 768, 800]
SOLVER:
  STEPS: [210000, 250000]
  MAX_ITER: 270000
OUTPUT_DIR: output/mask_rcnn_acfpn_R50_3x
