site_name: cellax
site_description: Mutable state for JAX training code
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
exclude_docs: "*.py"
nav:
  - index.md
  - tutorial.md
  - coming-from.md
  - Guides: [cells.md, layers.md, training.md, mixed-precision.md, solvers.md, memory.md, failures.md, debugging.md, files.md, fine-tuning.md, scaling.md, interop.md, util.md]
  - Reference: [reference.md, limits.md]
  - Evidence: [results.md, benchmarks.md, testing.md, architecture.md]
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
