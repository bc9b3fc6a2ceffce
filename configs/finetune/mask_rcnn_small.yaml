# For CPUs: a ResNet-18 from ImageNet, under a narrow pyramid from P3 and a narrow cascade.
_BASE_: ../base_finetune.yaml
MODEL:
  WEIGHTS: hf://timm/resnet18.tv_in1k
  RESNETS:
    DEPTH: 18
    RES2_OUT_CHANNELS: 64
  FPN:
    IN_FEATURES: [res3, res4, res5]
    OUT_CHANNELS: 128
  ACFPN:
    CEM:
      DILATIONS: [1, 3, 6, 12]  # C5 is undilated, and the images are small
      MID_CHANNELS: 128
      PATH_CHANNELS: 64
    AM:
      CXAM_CHANNELS: 64
      CNAM_CHANNELS: 128
  ANCHOR_GENERATOR:
    SIZES: [[32], [64], [128], [256]]
  RPN:
    IN_FEATURES: [p3, p4, p5, p6]
    BBOX_REG_LOSS_TYPE: giou
    BBOX_REG_LOSS_WEIGHT: 2.0
    PRE_NMS_TOPK_TRAIN: 300
    POST_NMS_TOPK_TRAIN: 300
    PRE_NMS_TOPK_TEST: 300
    POST_NMS_TOPK_TEST: 100
  ROI_HEADS:
    NAME: LeanCascadeROIHeads
    IN_FEATURES: [p3, p4, p5]
    BATCH_SIZE_PER_IMAGE: 64
    POSITIVE_FRACTION: 0.5
  ROI_BOX_HEAD:
    FC_DIM: 512
    CLS_AGNOSTIC_BBOX_REG: True
    BBOX_REG_LOSS_TYPE: giou
    BBOX_REG_LOSS_WEIGHT: 5.0
  ROI_MASK_HEAD:
    CONV_DIM: 128
    CLS_AGNOSTIC_MASK: True
    BATCH_SIZE_PER_IMAGE: 8
INPUT:
  MIN_SIZE_TRAIN: [352]
  MIN_SIZE_TEST: 352
OUTPUT_DIR: output/finetune_mask_rcnn_small
