site_name: keras-caps
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - Layers:
      - concepts.md
      - routing.md
      - equations.md
      - layers.md
      - deep-networks.md
      - examples.md
      - migrating.md
      - export.md
      - performance.md
      - reference.md
  - Data:
      - datasets.md
      - mimic3.md
      - mimic4.md
      - mortality.md
      - meds.md
      - physionet2012.md
      - file-forms.md
      - your-own-data.md
      - events-and-labels.md
      - reports.md
  - Experiments:
      - phenotyping.md
      - phenotyping-results.md
      - shapes.md
      - images.md
      - several-objects.md
      - tuning.md
  - Design:
      - departures.md
      - architecture.md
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
