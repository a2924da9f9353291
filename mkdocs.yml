site_name: iter_plugins
site_description: The retriever that remembers
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
markdown_extensions:
  - tables
  - fenced_code
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options:
              warn_missing_types: false
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - index.md
  - getting-started.md
  - Add history to an agent:
      - recipes.md
      - langchain.md
      - llamaindex.md
      - wrap.md
      - troubleshooting.md
  - Search your files:
      - indexing.md
      - tools.md
      - conversations.md
  - Run it in production:
      - serving.md
      - filters.md
      - cluster.md
      - models.md
  - Measure and train:
      - evaluation.md
      - training.md
      - reproducing.md
      - results.md
  - Reference:
      - api.md
      - ranking.md
      - limits.md
      - formats.md
      - architecture.md
