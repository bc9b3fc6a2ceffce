# The stem and res2..res4 start from ResNet-50's weights; the two dilated stages start random.
_BASE_: ../base_fpn.yaml
MODEL:
  META_ARCHITECTURE: ACFPNRCNN  # the new stages' GroupNorm sees a batch's padding
  BACKBONE:
    NAME: build_detnet_fpn_backbone
  RESNETS:
    OUT_FEATURES: [res2, res3, res4]
  FPN:
    IN_FEATURES: [res2, res3, res4]
OUTPUT_DIR: output/faster_rcnn_detnet59
