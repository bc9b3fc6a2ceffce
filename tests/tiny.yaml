# The demo's model on the tests' small images, for a few steps.
_BASE_: ../configs/demo.yaml
MODEL:
  DEVICE: cpu
  ACFPN:
    CEM:
      DILATIONS: [1, 2]
  ROI_HEADS:
    SCORE_THRESH_TEST: 0.0
INPUT:
  MIN_SIZE_TRAIN: [64]
  MIN_SIZE_TEST: 64
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.01
  WARMUP_ITERS: 2
  STEPS: [3]
  MAX_ITER: 4
  CHECKPOINT_PERIOD: 100
TEST:
  DETECTIONS_PER_IMAGE: 10
  EVAL_PERIOD: 0
