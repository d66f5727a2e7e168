defaults:
  - hydra/quiet@hydra
  - _self_
  - features: auto

log:
  path: ???             # a table; the logs of Bandit and of Vowpal Wabbit need no other key
  arm: arm              # columns, by name or by position from 0
  reward: reward
  propensity: propensity  # or a number, or estimated; null leaves out the policies' values
  text: null
  context: null         # a list; null takes the other columns, but for ids and leaks
  ignore: []
  categories: []        # columns of numbers that are codes
  available: null       # a column of JSON lists: the arms that were on offer
  reward_is_cost: null  # true if less of `reward` is better
  slot: null            # in a log of slates, the column of each row's position
  slate: null           # the column that names its slate
  propensity_kind: null # conditional on the slots above, or marginal
  last_rows: null
  expired_reward: null  # in a Bandit's log or store, the reward of decisions that got none
  header: null
  separator: null
  decimal: null  # null tells a point from a comma by the numbers
  thousands: null
  encoding: utf-8
  skip_rows: 0
  sheet: null  # of a workbook that has several

baseline: uniform       # for the lift: uniform, an arm, or a column that names an arm; null for none
confidence: 0.95
seed: 0
device: auto            # where the feature maps run: auto, cpu, cuda or cuda:N
preparation:            # steps around the maps, on data; false leaves one out (docs/pipeline.md)
  standardise_inputs: null
  centre_outputs: null
  intercept: null
  unit_length: null
  late_columns: null

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/rank-${now:%H-%M-%S.%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/rank-${now:%H-%M-%S.%f}
    subdir: ${job_name:}
  help:
    template: |
      From a log of decisions: what has it earned, and which feature map should be deployed?

        torchbandits-rank log.path=decisions.csv      a log that Bandit wrote
        torchbandits-rank log.path=clicks.csv log.arm=item log.reward=click log.propensity=p
        torchbandits-rank log.path=routed.csv log.text=question features=text
        torchbandits-rank log.path=decisions.csv +features.mine._target_=my_module.MyMap

      features: auto (the default), random, linear, text, noisy, none
      Columns:  log.context=[a,b]  log.ignore=[c]  log.categories=[d]  log.available=e
      Slates:   log.slot=position  log.slate=request  log.propensity_kind=conditional
      With no column of propensities: log.propensity=0.5, or estimated, or null
      Other:    log.reward_is_cost  log.last_rows  baseline  confidence  seed  device
      Add `--cfg job` to a command to see all of its keys and values.
