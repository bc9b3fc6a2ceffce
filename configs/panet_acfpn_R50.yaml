_BASE_: baselines/panet_fpn_R50.yaml
MODEL:
  BACKBONE:
    NAME: build_resnet_acfpn_panet_backbone
  RESNETS:
    RES5_DILATION: 2
OUTPUT_DIR: output/panet_acfpn_R50
