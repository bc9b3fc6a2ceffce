import os

# As the command does, before OpenCV is imported.
os.environ.setdefault("OPENCV_FOR_OPENMP_DYNAMIC_DISABLE", "1")
