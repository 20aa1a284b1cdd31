# conda env create -f environment.yml && conda activate ucvme && ucvme demo --out runs/demo
name: ucvme
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.14  # as in .python-version
  - pip
  - pip:
      - --editable .  # the libraries, at the versions in pyproject.toml
