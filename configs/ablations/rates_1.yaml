# Table XII.
_BASE_: ../faster_rcnn_acfpn_R50.yaml
MODEL:
  ACFPN:
    CEM:
      DILATIONS: [1]
OUTPUT_DIR: output/rates_1
