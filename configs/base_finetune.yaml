# The recipe for your own data. The sizes, anchors, proposals, samples and length follow the data.
_BASE_: base_acfpn.yaml
MODEL:
  MASK_ON: True
  PRECISION: reduced
  RESNETS:
    RES5_DILATION: 1
  ACFPN:
    AM:
      AFFINITY: cosine
      STRENGTH: 0.3
DATASETS:
  TRAIN: []
  TEST: []
  FIT_RECIPE: True
INPUT:
  ZOOM: [0.7, 1.4]
SOLVER:
  OPTIMIZER: AdamW
  RECIPE_GPUS: 1
  IMS_PER_BATCH: 2
  BASE_LR: 0.0004
  BACKBONE_MULTIPLIER: 0.3
  GATE_MULTIPLIER: 1.0
  WEIGHT_DECAY: 0.05
  WEIGHT_DECAY_BIAS: 0.0
  CLIP_GRADIENTS:
    ENABLED: True
    CLIP_TYPE: full_model
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 100
  STEPS: []
  MAX_ITER: 3200
  CHECKPOINT_PERIOD: 1000
TEST:
  EVAL_PERIOD: 1000
