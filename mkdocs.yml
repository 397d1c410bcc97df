site_name: jsegment
site_description: Fast, accurate segment reductions for JAX
theme:
  name: readthedocs

nav:
  - Quick start: index.md
  - Semantics: semantics.md
  - How-to:
      - Speed up a model as it is: how-to/accelerate.md
      - Recipes for other packages: how-to/recipes.md
      - Make a simulator fit: how-to/make-it-fit.md
      - Layers of a model: how-to/layers.md
      - Graph attention: how-to/graph-attention.md
      - An embedding bag: how-to/embedding-bag.md
      - Packed sequences: how-to/packed-sequences.md
      - Molecular forces: how-to/molecular-forces.md
      - A GCN on Cora: how-to/cora.md
      - Several devices: how-to/devices.md
      - The ops in Flax, Equinox and jraph: how-to/libraries.md
      - Export and the compilation cache: how-to/export.md
  - Porting:
      - From other libraries: migration.md
      - From Deeplearning4j: nd4j.md
  - Speed:
      - Performance: performance.md
      - Published models: results-models.md
      - CPU results: results-cpu.md
      - Growth and limits: results-limits.md
      - GPUs: gpu.md
  - API: api.md
  - The project:
      - Installing: install.md
      - Architecture: architecture.md
      - Developing: developing.md
      - Working on the CUDA kernels: developing-gpu.md

markdown_extensions:
  - tables
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_source: false
            show_root_heading: true
            show_root_full_path: false
            separate_signature: true
            heading_level: 3
            members_order: source
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false

validation:
  anchors: warn
