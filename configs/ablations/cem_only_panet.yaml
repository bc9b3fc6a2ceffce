# Table V: PANet, no attention.
_BASE_: ../panet_acfpn_R50.yaml
MODEL:
  ACFPN:
    AM:
      CXAM: False
      CNAM: False
OUTPUT_DIR: output/cem_only_panet
