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
  - arrays.md
  - models.md
  - adapting.md
  - checkpoints.md
  - In a running job: jobs.md
  - trainers.md
  - deepspeed.md
  - rule-files.md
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
