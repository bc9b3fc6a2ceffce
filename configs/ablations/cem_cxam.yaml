# Table VIII: context attention alone.
_BASE_: ../faster_rcnn_acfpn_R50.yaml
MODEL:
  ACFPN:
    AM:
      CNAM: False
OUTPUT_DIR: output/cem_cxam
