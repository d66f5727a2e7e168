defaults:
  - hydra/quiet@hydra
  - _self_
  - env: legendre
  - features: auto
  - policy: alexp
  - experiment: null
  - override hydra/sweeper: grid

horizon: null           # rounds; null takes the environment's default
runs: null              # independent runs in one batch; null is 20, or 3 on data
seed: 0
delay: 0                # each reward is heard this many rounds late
batch: 1                # rewards are heard only after every so many rounds
device: auto            # auto, cpu, cuda or cuda:N
dtype: float32          # or float64
compile: false          # run the rounds' tensor work through torch.compile
kernels: null           # fused CPU loops; false runs the torch code alone, and null is true
resume: null            # the folder of a job or a sweep to go on with
hindsight: null         # also play each map alone; null does so in simulations with no true map
tile_megabytes: null    # scratch memory for scoring agents; null picks by device
threads: null           # torch's CPU threads; null leaves them as they are
chart_points: 128       # about how many rounds are sampled for charts
chart_spacing: 4        # the least distance between those after round 16
checkpoint_seconds: 10  # the least time between checkpoints
preparation:            # steps around the maps, on data; false leaves one out (docs/pipeline.md)
  standardise_inputs: null
  centre_outputs: null
  intercept: null
  unit_length: null
  late_columns: null

hydra:
  run:
    dir: ${resumed_or:${resume},outputs/${now:%Y-%m-%d}/${now:%H-%M-%S.%f}}
  sweep:
    dir: ${resumed_or:${resume},multirun/${now:%Y-%m-%d}/${now:%H-%M-%S.%f}}
    subdir: ${job_name:}
  help:
    template: |
      Play a bandit policy against an environment, in many runs at once.

        torchbandits                                  ALEXP on Legendre maps
        torchbandits env.terms=3 policy=evidence runs=100 seed=1
        torchbandits env=logistic policy=ofu_ecolog horizon=3000 runs=200
        torchbandits env=table env.path=rows.csv env.label=class policy=evidence
        torchbandits -m policy=oracle,alexp,naive     a sweep, and its report
        torchbandits experiment=orthogonal            a named study
        torchbandits resume=FOLDER horizon=500        go on with a job

      $APP_CONFIG_GROUPS
      Top-level keys: horizon, runs, seed, delay, batch, device, dtype, compile, kernels, resume,
      hindsight, tile_megabytes, threads, chart_points, chart_spacing, checkpoint_seconds,
      preparation. Add `--cfg job` to a command to see all of its keys and values.
