_BASE_: panet_acfpn_R50.yaml
MODEL:
  WEIGHTS: detectron2://ImageNetPretrained/MSRA/R-101.pkl
  RESNETS:
    DEPTH: 101
OUTPUT_DIR: output/panet_acfpn_R101
