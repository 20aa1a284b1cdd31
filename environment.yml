# conda env create -f environment.yml && conda activate ucvme && ucvme demo --out runs/demo
name: ucvme
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12
  - pytorch>=2.11
  - torchvision>=0.26
  - pip
  - pip:
      - --editable .  # the rest, from pyproject.toml: conda-forge's jsonargparse is too old
