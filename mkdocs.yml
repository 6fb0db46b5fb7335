site_name: layoutmath
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Tutorials:
      - tutorials/layouts.md
      - tutorials/converting.md
      - tutorials/tensor-parallel.md
  - Moving tensors:
      - resharding.md
      - training.md
      - collectives.md
      - models.md
      - adapting.md
      - pipelines.md
  - Checkpoints:
      - checkpoints.md
      - jobs.md
      - trainers.md
      - deepspeed.md
      - megatron.md
      - stores.md
  - Coming from a framework:
      - frameworks.md
      - mindspore.md
      - tensor-maps.md
      - glossary.md
  - Reference:
      - layouts.md
      - plans.md
      - algebra.md
      - arrays.md
      - formats.md
      - model-types.md
      - rule-files.md
      - transforms.md
      - api.md
  - The project:
      - performance.md
      - limits.md
      - releases.md
      - architecture.md
      - contributing.md
hooks: [tools/site_index.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false
            extensions: [tools/docstrings.py]
            docstring_style: null
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            members_order: __all__
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: false
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false
            line_length: 100
markdown_extensions: [pymdownx.superfences]
