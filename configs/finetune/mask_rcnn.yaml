# For your own data, from a trained FPN. The context branch comes in over the warm-up.
_BASE_: ../mask_rcnn_acfpn_R50.yaml
MODEL:
  WEIGHTS: detectron2://COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x/137849600/model_final_f10217.pkl
DATASETS:
  TRAIN: []
  TEST: []
SOLVER:  # without --epochs: 4,000 steps of 2 images, or as many images on more GPUs
  WARMUP_ITERS: 50
  STEPS: [333, 444]
  MAX_ITER: 500
  CHECKPOINT_PERIOD: 100
TEST:
  EVAL_PERIOD: 100
OUTPUT_DIR: output/finetune_mask_rcnn
