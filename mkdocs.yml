site_name: gkd_plus
use_directory_urls: false
exclude_docs: "*.py"
theme:
  name: material
  font: false  # The site then loads nothing from elsewhere.
  features: [navigation.sections, content.code.copy]
plugins: [search]
markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.superfences
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
nav:
  - index.md
  - Start: [start/install.md, start/tutorial.md, start/from-trl.md, start/glossary.md]
  - Guides:
      - guides/data.md
      - guides/recipes.md
      - guides/runs.md
      - guides/teachers.md
      - guides/cache.md
      - guides/generate.md
      - guides/tokenizers.md
      - guides/rollouts.md
      - guides/distributed.md
      - guides/evaluation.md
      - guides/export.md
      - guides/vision.md
      - guides/seq2seq.md
      - guides/classifiers.md
      - guides/embedding.md
      - guides/custom-models.md
      - guides/extending.md
      - guides/troubleshooting.md
  - Reference:
      - reference/options.md
      - reference/commands.md
      - reference/api.md
      - reference/metrics.md
      - reference/formats.md
      - reference/combinations.md
      - reference/models.md
  - Background:
      - background/methods.md
      - background/results.md
      - background/speed.md
      - background/fast-paths.md
      - background/architecture.md
      - background/tested.md
