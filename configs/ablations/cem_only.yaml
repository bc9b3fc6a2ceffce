# Tables V and VIII: no attention.
_BASE_: ../faster_rcnn_acfpn_R50.yaml
MODEL:
  ACFPN:
    AM:
      CXAM: False
      CNAM: False
OUTPUT_DIR: output/cem_only
