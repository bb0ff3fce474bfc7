project:
  output-dir: _docs

website:
  title: "blurr_mp"
  site-url: "/"
  description: "Model-parallel training of Hugging Face models with fastai"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
