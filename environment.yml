# No build is pinned: the solver takes CUDA builds on a machine with a GPU driver.
name: acfpn
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - detectron2
  - pytorch>=2.4
  - torchvision
  - fvcore
  - pycocotools
  - py-opencv
  - huggingface_hub
  - safetensors
  - tensorboard
  - pip
  # development
  - pytest
  - hypothesis
  - ruff
  - mypy
