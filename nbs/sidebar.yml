website:
  sidebar:
    collapse-level: 2
    contents:
      - index.ipynb
      - section: Tutorials
        contents:
          - tutorials/gpt2.ipynb
          - tutorials/t5.ipynb
      - section: Guides
        contents:
          - guides/device_maps.ipynb
          - guides/will_it_fit.ipynb
          - guides/several_processes.ipynb
          - guides/saving.ipynb
          - guides/data.ipynb
          - guides/errors.ipynb
          - guides/coming_from_blurr.ipynb
          - guides/performance.ipynb
          - guides/architecture.ipynb
      - guides/reference.ipynb
      - section: Source
        contents:
          - all.ipynb
          - compat.ipynb
          - section: cli
            contents: cli/*.ipynb
          - section: legacy
            contents: legacy/*.ipynb
          - section: learner
            contents: learner/*.ipynb
          - section: data
            contents: data/*.ipynb
          - section: local
            contents: local/*.ipynb
          - section: mesh
            contents: mesh/*.ipynb
          - section: engine
            contents: engine/*.ipynb
          - section: planning
            contents: planning/*.ipynb
          - section: step
            contents: step/*.ipynb
          - section: model
            contents: model/*.ipynb
