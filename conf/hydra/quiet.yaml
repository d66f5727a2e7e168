# For every command: Hydra prints and writes nothing, and a refused command leaves no folder.
output_subdir: null
job_logging:
  root:
    level: WARNING
    handlers: [console]
  handlers:
    file:
      delay: true
hydra_logging:
  root:
    level: WARNING
callbacks:
  destination:
    _target_: torchbandits.harness.configs.Destination
