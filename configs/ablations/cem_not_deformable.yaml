# Table VI.
_BASE_: cem_only.yaml
MODEL:
  ACFPN:
    CEM:
      DEFORMABLE: False
OUTPUT_DIR: output/cem_not_deformable
