# Table XI: C5 at stride 32.
_BASE_: ../faster_rcnn_acfpn_R101.yaml
MODEL:
  RESNETS:
    RES5_DILATION: 1
OUTPUT_DIR: output/undilated_R101
