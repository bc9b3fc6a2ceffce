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

if [ -d "$prefix/conda-meta" ]; then action=update; else action=create; fi
CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
    "$tool" env "$action" --prefix "$prefix" --file environment.yml
