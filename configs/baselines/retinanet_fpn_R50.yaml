_BASE_: ../base_fpn.yaml
MODEL:
  META_ARCHITECTURE: RetinaNet
  BACKBONE:
    NAME: build_retinanet_resnet_fpn_backbone
  RESNETS:
    OUT_FEATURES: [res3, res4, res5]
  FPN:
    IN_FEATURES: [res3, res4, res5]
  ANCHOR_GENERATOR:
    SIZES:  # thirds of an octave
      - [32, 40.3175, 50.7968]
      - [64, 80.6349, 101.5937]
      - [128, 161.2699, 203.1873]
      - [256, 322.5398, 406.3747]
      - [512, 645.0796, 812.7493]
  RETINANET:
    SMOOTH_L1_LOSS_BETA: 0.0
SOLVER:
  BASE_LR: 0.01
OUTPUT_DIR: output/retinanet_fpn_R50
