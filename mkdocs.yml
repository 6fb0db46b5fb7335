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
  - layouts.md
  - plans.md
  - algebra.md
  - resharding.md
  - collectives.md
  - training.md
  - arrays.md
  - models.md
  - adapting.md
  - checkpoints.md
  - In a running job: jobs.md
  - stores.md
  - trainers.md
  - deepspeed.md
  - megatron.md
  - architectures.md
  - rule-files.md
  - transforms.md
  - formats.md
  - frameworks.md
  - mindspore.md
  - tensor-maps.md
  - pipelines.md
  - performance.md
  - limits.md
  - api.md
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
