site_name: keras-caps
theme:
  name: readthedocs
  highlightjs: false
extra_css: [style.css]
nav:
  - index.md
  - install.md
  - Layers:
      - concepts.md
      - layers.md
      - migrating.md
      - tuning.md
      - equations.md
  - Clinical studies:
      - your-own-data.md
      - tables.md
      - reports.md
      - phenotyping.md
      - datasets.md
      - mimic.md
  - images.md
  - Evidence:
      - results.md
      - performance.md
  - reference.md
  - architecture.md
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options:
              warnings: false
            filters: ["!^_", "!^(build|call|compute_.*|from_config|get_config)$"]
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
