# Table VIII: content attention alone.
_BASE_: ../faster_rcnn_acfpn_R50.yaml
MODEL:
  ACFPN:
    AM:
      CXAM: False
OUTPUT_DIR: output/cem_cnam
