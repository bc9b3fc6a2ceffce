# Table XII.
_BASE_: ../faster_rcnn_acfpn_R50.yaml
MODEL:
  ACFPN:
    CEM:
      DILATIONS: [3, 12, 24]
OUTPUT_DIR: output/rates_3_12_24
