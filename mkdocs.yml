site_name: Cotan
site_description: JAX's programming model on its own compiler
use_directory_urls: false  # so that the site also opens from the disk, though search needs a server
hooks: [tools/manual.py]  # adds the examples and the API reference
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: teal}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal}

extra_css: [manual.css]

plugins:
  - search:
      separator: '[\s\-.,:()]+'

markdown_extensions:
  - pymdownx.highlight:
      extend_pygments_lang: [{name: output, lang: text}]
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - Start:
      - Overview: index.md
      - start/quickstart.md
      - start/from-jax.md
      - start/thinking.md
      - start/traps.md
      - start/faq.md
      - start/glossary.md
  - Guides:
      - Arrays:
          - guides/arrays.md
          - guides/promotion.md
          - guides/pytrees.md
          - guides/random.md
          - guides/control-flow.md
          - guides/convolutions.md
          - guides/sparse.md
      - Transformations:
          - guides/jit.md
          - guides/vmap.md
          - guides/derivatives.md
          - guides/cookbook.md
          - guides/custom-rules.md
          - guides/rematerialisation.md
      - Training:
          - guides/training.md
          - ecosystem.md
          - guides/toolkit.md
          - guides/checkpoints.md
          - guides/quantisation.md
          - guides/lora.md
          - guides/kernels.md
          - guides/fine-tuning.md
      - Running:
          - guides/debugging.md
          - guides/profiling.md
          - guides/concurrency.md
          - guides/options.md
          - guides/limits.md
      - Devices:
          - devices.md
          - guides/sharding.md
          - guides/xmap.md
          - guides/processes.md
      - Programs:
          - guides/export.md
          - guides/programs.md
          - guides/shipping.md
  - Inside:
      - How it works:
          - inside/jaxpr.md
          - inside/extending.md
          - inside/machine-code.md
          - inside/from-scratch.md
          - architecture.md
          - inside/wire-format.md
      - The project:
          - inside/contributing.md
          - inside/compatibility.md
          - inside/release-notes.md
  - Results:
      - performance.md
      - accuracy.md
      - differences.md
