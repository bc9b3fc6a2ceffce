# Table IX.
_BASE_: ../faster_rcnn_acfpn_R50.yaml
MODEL:
  ACFPN:
    AM:
      POOLING: max
OUTPUT_DIR: output/max_pooling_R50
