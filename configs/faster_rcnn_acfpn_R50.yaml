_BASE_: base_acfpn.yaml
OUTPUT_DIR: output/faster_rcnn_acfpn_R50
