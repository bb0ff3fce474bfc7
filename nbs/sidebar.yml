website:
  sidebar:
    collapse-level: 2
    contents:
      - index.ipynb
      - guides/glossary.ipynb
      - guides/comparison.ipynb
      - section: Tutorials
        contents:
          - tutorials/gpt2.ipynb
          - tutorials/chat.ipynb
          - tutorials/t5.ipynb
          - tutorials/entities.ipynb
          - tutorials/questions.ipynb
          - tutorials/masked_lm.ipynb
          - tutorials/labels.ipynb
      - section: Guides
        contents:
          - guides/checking.ipynb
          - guides/data.ipynb
          - guides/conversations.ipynb
          - guides/will_it_fit.ipynb
          - guides/large_models.ipynb
          - guides/device_maps.ipynb
          - guides/several_processes.ipynb
          - guides/saving.ipynb
          - guides/long_runs.ipynb
          - guides/own_loss.ipynb
          - guides/coming_from_blurr.ipynb
          - guides/errors.ipynb
      - section: Look up
        contents:
          - guides/reference.ipynb
          - guides/supported_models.ipynb
          - guides/same_results.ipynb
          - guides/performance.ipynb
      - section: Contributing
        contents:
          - guides/architecture.ipynb
          - guides/adding_a_task.ipynb
      - section: Source
        contents:
          - all.ipynb
          - compat.ipynb
          - section: cli
            contents: cli/*.ipynb
          - section: cli/checks
            contents: cli/checks/*.ipynb
          - section: legacy
            contents: legacy/*.ipynb
          - section: local
            contents: local/*.ipynb
          - section: learner
            contents: learner/*.ipynb
          - section: learner/resuming
            contents: learner/resuming/*.ipynb
          - section: tasks
            contents: tasks/*.ipynb
          - section: data
            contents: data/*.ipynb
          - section: data/readers
            contents: data/readers/*.ipynb
          - section: engines
            contents: engines/*.ipynb
          - section: engines/one_process
            contents: engines/one_process/*.ipynb
          - section: engines/ranks
            contents: engines/ranks/*.ipynb
          - section: planning
            contents: planning/*.ipynb
          - section: planning/costs
            contents: planning/costs/*.ipynb
          - section: planning/schedules
            contents: planning/schedules/*.ipynb
          - section: objectives
            contents: objectives/*.ipynb
          - section: step
            contents: step/*.ipynb
          - section: model
            contents: model/*.ipynb
          - errors.ipynb
