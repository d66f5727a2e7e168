# A table with a column of rewards for each arm; the rest is the context. See docs/experiments.md.
_target_: torchbandits.environments.Rewards
path: ???
arms: ???  # the columns of rewards: a list of names, or of positions from 0
text: null  # a column of free text
categories: []  # columns that look like numbers but are not
ignore: []  # columns to leave out

slate: 1  # how many arms are played for each row
costs: null  # one for each of the arms, as in [0,1]
budget: null  # the highest mean cost of a decision
shuffle: true  # false shows the rows in their own order

header: null  # null expects a header, and refuses one that looks like data
separator: null  # null finds commas, semicolons, tabs, bars or spaces
decimal: null  # null tells a point from a comma by the numbers
thousands: null
encoding: utf-8
skip_rows: 0  # lines above the header
sheet: null  # of a workbook that has several
