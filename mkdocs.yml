site_name: attn-kernels
use_directory_urls: false
exclude_docs: /example-plugin/
theme:
  name: readthedocs
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [packages/*/src]
          options:
            show_root_heading: true
            show_source: false
            filters: ["!^_"]
            show_if_no_docstring: true
            separate_signature: true
            show_signature_annotations: true
            docstring_options:
              warnings: false
nav:
  - index.md
  - Guide:
      - guide/install.md
      - guide/video.md
      - guide/approximate.md
      - guide/masks.md
      - guide/backends.md
      - guide/layer.md
      - guide/sparse-mla.md
      - guide/indexer.md
      - guide/training.md
      - guide/stages.md
      - guide/distributed.md
      - guide/blackwell.md
      - guide/plugins.md
  - Integrations:
      - integrations/drop-ins.md
      - integrations/diffusers.md
      - integrations/comfyui.md
      - integrations/fastvideo.md
      - integrations/flash-attention.md
      - integrations/transformers.md
      - integrations/vllm.md
      - integrations/sglang.md
      - integrations/flashmla.md
      - integrations/transformer-engine.md
  - Reference:
      - reference/conventions.md
      - reference/support.md
      - reference/command.md
      - reference/api/index.md
      - reference/api/core.md
      - reference/api/vsa.md
      - reference/api/v4.md
      - reference/api/masks.md
      - reference/api/plugin.md
  - Benchmarks:
      - benchmarks/index.md
      - benchmarks/vsa.md
      - benchmarks/approximate.md
      - benchmarks/forward.md
      - benchmarks/sparse-mla.md
      - benchmarks/ampere.md
      - benchmarks/training.md
      - benchmarks/v4.md
      - benchmarks/engines.md
      - benchmarks/backends.md
  - Internals:
      - internals/architecture.md
      - internals/kernels.md
      - internals/blackwell-vsa.md
      - internals/blackwell-v4.md
      - internals/emulator.md
      - internals/releases.md
