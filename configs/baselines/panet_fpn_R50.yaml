_BASE_: ../base_fpn.yaml
MODEL:
  META_ARCHITECTURE: ACFPNRCNN  # GroupNorm sees a batch's padding here too
  BACKBONE:
    NAME: build_resnet_panet_backbone
  ROI_HEADS:
    NAME: PANetROIHeads
  ROI_BOX_HEAD:
    NAME: PANetBoxHead
    NUM_CONV: 4
    NUM_FC: 1
    NORM: GN
  ROI_MASK_HEAD:
    NAME: PANetMaskHead
    NORM: GN
OUTPUT_DIR: output/panet_fpn_R50
