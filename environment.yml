# From the checkout: conda env create -f environment.yml && conda activate lightning_freq
name: lightning_freq
channels: [conda-forge, nodefaults]
dependencies:
  - python>=3.11,<3.14
  - make
  - pip
  - pip:
      - --editable .
