# `make hooks` installs these. They run the tools that pyproject.toml pins, so they agree with `make lint`.
repos:
  - repo: local
    hooks:
      - id: style
        name: ruff, cython-lint and actionlint
        entry: make --silent style
        language: system
        pass_filenames: false
        files: \.(py|pyi|pyx|pxd|md|toml|yml)$
