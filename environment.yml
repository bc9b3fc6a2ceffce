# Where there is an NVIDIA driver, scripts/create_env.sh asks for the CUDA builds of these.
name: acfpn
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - detectron2
  - pytorch>=2.4
  - torchvision>=0.19
  - fvcore
  - pycocotools
  - py-opencv
  - huggingface_hub
  - safetensors
  - tensorboard
  - matplotlib-base
  - contourpy
  - jinja2
  - onnx
  - onnxruntime
  - pip
  - pip:
      - faster-coco-eval>=1.8.1,<2
      - av>=17
      - pi-heif
      - pillow-avif-plugin
      - shapely>=2
      - openvino>=2025
      - timm>=1.0
      - pytest-xdist>=3.6
  # development
  - pytest
  - hypothesis
  - ruff
  - mypy
