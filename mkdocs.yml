site_name: tangents
theme:
  name: material
  font: false
nav:
  - Start here: index.md
  - Recipes: recipes.md
  - Estimates and their errors: estimates.md
  - Choosing a covariance: covariances.md
  - The algebra of Gaussians: algebra.md
  - Time series: series.md
  - Sparse models: sparse.md
  - Covariances at scale: scale.md
  - Heavy tails and priors: distributions.md
  - Posteriors, optimisers and samplers: fitting.md
  - Writing a rule: rules.md
  - Registering a type: types.md
  - Complex and spectral rules: complex.md
  - From other libraries: migrating.md
  - Design: design.md
  - Devices: devices.md
  - Limits and accuracy: limits.md
  - Speed: speed.md
  - Which class a result has: classes.md
  - Reference: reference.md
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            members_order: __all__
            filters: ["!^_"]
            docstring_options:
              warn_missing_types: false
validation:
  anchors: warn
