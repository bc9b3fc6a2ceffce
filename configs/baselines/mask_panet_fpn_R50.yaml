_BASE_: panet_fpn_R50.yaml
MODEL:
  MASK_ON: True
OUTPUT_DIR: output/mask_panet_fpn_R50
