_BASE_: mask_rcnn_small.yaml
MODEL:
  MASK_ON: False
OUTPUT_DIR: output/finetune_faster_rcnn_small
