#!/bin/sh
# Create or update the conda environment at $1 from environment.yml.
set -eu
prefix=$1

tool=$(command -v micromamba || command -v mamba || command -v conda || true)
if [ -z "$tool" ]; then
    tool=$PWD/.bootstrap/conda/bin/micromamba
    if [ ! -x "$tool" ]; then
        echo "No micromamba, mamba or conda is on PATH: installing micromamba into .bootstrap/"
        python3 -m pip install --quiet --upgrade --target .bootstrap/python py-rattler
        PYTHONPATH=.bootstrap/python python3 -c '
import asyncio, rattler
packages = asyncio.run(rattler.solve(["conda-forge"], ["micromamba"],
                                     virtual_packages=rattler.VirtualPackage.detect()))
asyncio.run(rattler.install(packages, ".bootstrap/conda", show_progress=False))'
    fi
fi

# Left to itself, the solver settles for CPU builds when the CUDA ones conflict.
# CONDA_OVERRIDE_CUDA decides if it is set: a version asks for CUDA, and "" for the CPU.
if [ -n "${CONDA_OVERRIDE_CUDA+set}" ]; then
    cuda=$CONDA_OVERRIDE_CUDA
elif [ -e /proc/driver/nvidia/version ] || nvidia-smi -L >/dev/null 2>&1; then
    cuda=yes
else
    cuda=
fi
spec=environment.yml
if [ -n "$cuda" ]; then
    mkdir -p .bootstrap
    spec=.bootstrap/environment-cuda.yml
    sed -E 's/^  - (pytorch|torchvision)(>=[0-9.]+)$/  - \1 \2 cuda*/' environment.yml >"$spec"
fi

refuse() {
    echo "$1 For the CPU builds, run: CONDA_OVERRIDE_CUDA= make env" >&2
    exit 1
}

if [ -d "$prefix/conda-meta" ]; then action=update; else action=create; fi
CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true "$tool" env "$action" --prefix "$prefix" --file "$spec" ||
    if [ -n "$cuda" ]; then refuse "The CUDA builds could not be installed."; else exit 1; fi

if [ -n "$cuda" ] && ! "$prefix/bin/python" -c '
import torch, torchvision
raise SystemExit(not torch.version.cuda or torchvision.extension._check_cuda_version() < 0)'; then
    refuse "This machine is to use CUDA, but torch or torchvision in $prefix has none."
fi
