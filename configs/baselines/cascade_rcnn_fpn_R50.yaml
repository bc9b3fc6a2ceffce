_BASE_: faster_rcnn_fpn_R50.yaml
MODEL:
  RPN:
    POST_NMS_TOPK_TRAIN: 2000
  ROI_HEADS:
    NAME: CascadeROIHeads
  ROI_BOX_HEAD:
    CLS_AGNOSTIC_BBOX_REG: True
OUTPUT_DIR: output/cascade_rcnn_fpn_R50
