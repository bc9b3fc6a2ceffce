# Where there is an NVIDIA driver, scripts/create_env.sh asks for the CUDA builds of these.
name: acfpn
channels:
  - conda-forge
  - nodefaults
dependencies:
  # detectron2's last build is for 3.13, and that one is on torch 2.9, whose loader is unsafe.
  - python=3.12
  - detectron2
  - pytorch>=2.4
  - torchvision>=0.19
  - fvcore
  - pycocotools
  - py-opencv
  - tensorboard
  - matplotlib-base
  - contourpy
  - jinja2
  - pip
  - pip:
      - faster-coco-eval>=1.8.1,<2
      - av>=17
      - pi-heif
      - pillow-avif-plugin
      - shapely>=2
      - huggingface_hub
      - safetensors
      - onnx
      - onnxruntime
      - openvino>=2025
      - timm>=1.0
      # development
      - pytest
      - pytest-xdist>=3.6
      - hypothesis
      - ruff
      - mypy
