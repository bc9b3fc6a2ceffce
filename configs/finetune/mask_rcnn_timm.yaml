# The small model's pyramid and heads, on any of timm's networks with its pretrained weights.
_BASE_: mask_rcnn_small.yaml
MODEL:
  WEIGHTS: timm://
  BACKBONE:
    NAME: build_timm_acfpn_backbone
  TIMM:
    NAME: convnext_tiny.in12k_ft_in1k
OUTPUT_DIR: output/finetune_mask_rcnn_timm
