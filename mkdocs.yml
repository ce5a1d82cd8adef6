site_name: njt
site_description: A jagged tensor for PyTorch
site_dir: build/site
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]

extra_css: [site.css]
hooks: [docs/mkdocs_hooks.py]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: examples/*

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false # the source is read, so the build needs no torch
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            members_order: source
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, returns_multiple_items: false }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

nav:
  - Start:
      - Overview: index.md
      - install.md
      - tutorial.md
      - comparison.md
  - Guides:
      - fine-tuning.md
      - embeddings.md
      - generation.md
      - speech-and-images.md
      - recommenders.md
      - data.md
      - distributed.md
      - compile.md
      - migration.md
  - Explanation:
      - batches.md
      - How vectorize works: vectorize.md
      - How unpad works: unpad.md
      - attention.md
      - architecture.md
  - Reference:
      - api.md
      - limits.md
      - ops.md
      - models.md
      - performance.md
      - backends.md
      - gpu.md
      - waits.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
