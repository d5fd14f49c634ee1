site_name: ibwire
site_description: Packet dissector and wire-format codec for InfiniBand and RoCE
copyright: MIT licence
use_directory_urls: false  # so that site/index.html opens from the disk

nav:
  - 1. Start: index.md
  - 2. Capture: capture.md
  - 3. Inspect: inspect.md
  - 4. Browse: view.md
  - 5. Diagnose: diagnose.md
  - 6. Watch: watch.md
  - 7. Storage: storage.md
  - 8. Map a fabric: fabric.md
  - 9. Build and test: build-and-test.md
  - 10. Simulate: simulate.md
  - 11. Python: python.md
  - 12. Reference:
      - Contents: reference/index.md
      - Look up:
          - reference/commands.md
          - reference/fields.md
          - reference/findings.md
          - reference/api.md
          - reference/glossary.md
      - Capturing and reading:
          - reference/capture-tools.md
          - reference/capture-files.md
          - reference/many-files.md
          - reference/command-line.md
          - reference/filters.md
          - reference/analysis-fields.md
          - reference/tables.md
          - reference/stats.md
          - reference/diff.md
      - Diagnosing:
          - reference/check.md
          - reference/jobs.md
          - reference/storage.md
          - reference/connections.md
          - reference/rules.md
          - reference/flow-control.md
          - reference/taps.md
          - reference/watch.md
          - reference/live-analysis.md
          - reference/topology.md
      - Making traffic:
          - reference/crafting.md
          - reference/endpoint.md
          - reference/test-benches.md
          - reference/rewrite.md
          - reference/fuzzing.md
          - reference/simulate.md
          - reference/simulate-reservation.md
          - reference/simulate-gateway.md
      - Python:
          - reference/packets.md
          - reference/management.md
          - reference/storage-headers.md
          - reference/values.md
          - reference/scapy.md
          - reference/plugins.md
      - The project:
          - reference/protocols.md
          - reference/wireshark.md
          - reference/limits.md
          - reference/performance.md
          - reference/stability.md
  - 13. Internals: internals.md

not_in_nav: /repository/
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # which would come from the network
  navigation_depth: 3
extra_css: [site-parts/style.css]

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: "#" }

hooks: [docs/site-parts/links.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/site-parts/api.py]
            filters: public
            members_order: __all__
            merge_init_into_class: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
