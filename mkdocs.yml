# The docs as a site. scripts/docs builds it, and docs/testing.md says how to add a page.
site_name: jaxfourier
site_description: Study how transformers do arithmetic with Fourier features, in JAX and Flax.
site_dir: build/site
strict: true
use_directory_urls: false # The pages can then be read from a disk too.

# Paths start at the repository's root: see scripts/docs_site/repository.py.
nav:
  - Home: README.md
  - Start:
      - Tutorial: docs/tutorial.ipynb
      - From TransformerLens: docs/transformerlens.md
      - Glossary: docs/glossary.md
  - How-to:
      - The explorer: docs/explorer.md
      - Your own training loop: docs/library.md
      - A model in Python: docs/python.md
      - Attention heads and circuits: docs/heads-and-edges.md
      - Your own problems: docs/own-problems.md
      - Training: docs/training.md
      - Long numbers: docs/long-numbers.md
      - Hugging Face models: docs/models.md
      - Asking a model: docs/asking.md
      - GPUs, TPUs and several hosts: docs/devices.md
      - Launching: docs/launch.md
      - The papers' figures: docs/figures.md
      - Extending: docs/extending.md
      - Testing: docs/testing.md
  - Reference:
      - Commands: docs/commands.md
      - Every flag: docs/reference/command-line.md
      - Python API:
          - Overview: docs/reference/api-overview.md
          - Functions: docs/reference/api-functions.md
          - The Flax model: docs/reference/api-transformer.md
          - Subject: docs/reference/api-subject.md
          - Result classes: docs/reference/api-results.md
          - Fourier kernels: docs/reference/api-fourier.md
          - Errors: docs/reference/api-errors.md
      - JSON records: docs/reference/api-records.md
      - The study file: docs/study.md
      - Analyses: docs/analyses.md
      - Probes and interventions: docs/interventions.md
      - The grokking circuit: docs/circuit.md
      - The report: docs/report.md
      - Claims: docs/claims.md
      - The run folder: docs/run-folder.md
      - Details of the how-to pages:
          - The library: docs/reference/library.md
          - Hooks and results: docs/reference/hooks.md
          - Circuit methods: docs/reference/circuit-methods.md
          - Files of problems: docs/reference/problem-files.md
          - Training: docs/reference/training.md
          - Long numbers: docs/reference/long-numbers.md
          - Models: docs/reference/models.md
          - Asking and errors: docs/reference/asking.md
          - Devices: docs/reference/devices.md
          - Launching: docs/reference/launch.md
      - Architecture: docs/architecture.md
      - Changelog: CHANGELOG.md
  - Findings:
      - Results: docs/results.md
      - The desk study: docs/desk.md
      - The causal study: docs/causal.md
      - At the real size: docs/real-size.md
      - Where the help comes from: docs/transfer.md
      - Six-digit addition: docs/long-addition.md
      - Beside the paper: docs/findings.md
      - Circuits of the periods: docs/period-circuits.md
      - Pre-trained models: docs/pretrained.md
      - Outside data: docs/own-problems-findings.md
      - Grokking: docs/grokking.md
      - Performance: docs/performance.md

# In a strict build, every warning is an error.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks:
  - scripts/docs_site/repository.py
  - scripts/docs_site/commands.py

watch: [README.md, CHANGELOG.md, jaxfourier]

theme:
  name: material
  custom_dir: scripts/docs_site/theme
  font: false # Web fonts would come from another host.
  icon:
    logo: material/sine-wave
  features:
    - content.code.copy
    - navigation.footer
    - navigation.tabs
    - search.highlight
    - toc.follow

extra_css: [extra.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that GitHub makes.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search:
      # Splitting at dots and brackets lets "gradients" find Subject.gradients(...).
      separator: '[\s\-,:=\[\]()"`/]+|\.(?!\d)'
  - mkdocstrings:
      custom_templates: scripts/docs_site/templates
      handlers:
        python:
          options:
            extensions: [scripts/docs_site/docstrings.py]
            docstring_options:
              returns_multiple_items: false
              warn_missing_types: false
              # One entry may describe several arguments. tests/test_docstrings.py checks the names.
              warn_unknown_params: false
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            line_length: 88
            members: false # A page asks for those that pass the filters with `members: null`.
            members_order: [__all__, source]
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            signature_crossrefs: true
