# From the checkout: conda env create -f environment.yml
name: leverbook
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.14
  - altair>=5.5
  - ipywidgets>=8.1
  - jupyterlab>=4.2
  - nbmake
  - numpy>=2
  - pandas>=3
  - papermill>=2.6
  - pyarrow>=17
  - pytest
  - scipy>=1.13
  - pip
  - pip:
      # conda-forge has no scrapbook. Leverbook itself brings its smaller dependencies.
      - scrapbook>=0.5
      - --editable .
