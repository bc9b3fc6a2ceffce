# Table XII.
_BASE_: ../faster_rcnn_acfpn_R50.yaml
MODEL:
  ACFPN:
    CEM:
      DILATIONS: [3, 6, 9, 12, 18, 24, 32]
OUTPUT_DIR: output/rates_3_6_9_12_18_24_32
