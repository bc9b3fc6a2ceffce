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
  - matplotlib-base
  - onnx
  - onnxruntime
  - pip
  - pip:
      - faster-coco-eval>=1.7
  # development
  - pytest
  - hypothesis
  - ruff
  - mypy
