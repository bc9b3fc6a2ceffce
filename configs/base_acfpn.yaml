_BASE_: base_fpn.yaml
MODEL:
  META_ARCHITECTURE: ACFPNRCNN
  BACKBONE:
    NAME: build_resnet_acfpn_backbone
  RESNETS:
    RES5_DILATION: 2
SOLVER:
  GATE_MULTIPLIER: 0.01  # at the full rate, the gates close or saturate in the first steps
