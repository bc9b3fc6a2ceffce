# Table VII.
_BASE_: cem_not_deformable.yaml
MODEL:
  ACFPN:
    CEM:
      DENSE: False
OUTPUT_DIR: output/cem_not_deformable_not_dense
