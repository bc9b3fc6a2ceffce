# What the authors' Caffe2 release builds, but with its dropout in training only.
_BASE_: cem_not_deformable.yaml
MODEL:
  ACFPN:
    CEM:
      GLOBAL_CONTEXT: False
      DROPOUT: 0.1
OUTPUT_DIR: output/authors_release
