_BASE_: cascade_rcnn_fpn_R50.yaml
MODEL:
  MASK_ON: True
OUTPUT_DIR: output/cascade_mask_rcnn_fpn_R50
