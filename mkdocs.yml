site_name: cellax
site_description: Mutable state for JAX training code
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
exclude_docs: "*.py"
nav:
  - index.md
  - Tutorial: [tutorial.md, coming-from.md, dreamer.md]
  - Tasks:
      - resuming.md
      - debugging.md
      - capture.md
      - memory.md
      - mixed-precision.md
      - freezing.md
      - per-example-gradients.md
      - populations.md
      - generative.md
      - threads.md
      - scaling.md
      - cluster.md
      - fine-tuning.md
      - interop.md
      - solvers.md
  - Reference: [cells.md, layers.md, training.md, failures.md, files.md, util.md, reference.md, limits.md, results.md]
  - Internals: [architecture.md, testing.md, benchmarks.md]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/fence_examples.py]
            filters: ["!^_", "^__call__$"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false
