site_name: rlle
site_description: Teach a pretrained image classifier to say "I don't know".
site_dir: build/site

theme:
  name: material
  font: false  # The theme's fonts come from another host.
  icon:
    logo: material/help-box-outline
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

plugins:
  - search

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - index.md
      - tutorial.md
      - glossary.md
  - Guides:
      - finetuning.md
      - calibration.md
      - reject.md
      - backbones.md
      - inspection.md
      - evaluation.md
      - teaching.md
      - serving.md
      - ci.md
      - monitoring.md
      - export.md
      - scale.md
      - experiments.md
  - Reference:
      - cli.md
      - python.md
      - inputs.md
      - output.md
      - checkpoint.md
      - method.md
      - results.md
      - architecture.md
