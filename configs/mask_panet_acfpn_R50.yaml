_BASE_: panet_acfpn_R50.yaml
MODEL:
  MASK_ON: True
OUTPUT_DIR: output/mask_panet_acfpn_R50
