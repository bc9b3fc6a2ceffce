_BASE_: cascade_rcnn_acfpn_R50.yaml
MODEL:
  MASK_ON: True
OUTPUT_DIR: output/cascade_mask_rcnn_acfpn_R50
