_BASE_: ../base_fpn.yaml
OUTPUT_DIR: output/faster_rcnn_fpn_R50
