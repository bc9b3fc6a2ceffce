_BASE_: mask_panet_acfpn_R50.yaml
MODEL:
  WEIGHTS: detectron2://ImageNetPretrained/MSRA/R-101.pkl
  RESNETS:
    DEPTH: 101
OUTPUT_DIR: output/mask_panet_acfpn_R101
