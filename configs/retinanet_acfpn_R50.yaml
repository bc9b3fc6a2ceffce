_BASE_: baselines/retinanet_fpn_R50.yaml
MODEL:
  META_ARCHITECTURE: ACFPNRetinaNet
  BACKBONE:
    NAME: build_retinanet_resnet_acfpn_backbone
  RESNETS:
    RES5_DILATION: 2
OUTPUT_DIR: output/retinanet_acfpn_R50
