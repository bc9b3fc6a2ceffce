# Table V: Cascade R-CNN, no attention.
_BASE_: ../cascade_rcnn_acfpn_R50.yaml
MODEL:
  ACFPN:
    AM:
      CXAM: False
      CNAM: False
OUTPUT_DIR: output/cem_only_cascade
