# A labelled table, in any of the usual files: each class is an arm. See docs/formats.md.
_target_: torchbandits.environments.Table
path: ???
label: ???  # the column of classes: a name, or a position from 0
text: null  # a column of free text
describe_arms: false  # true reads the classes' names as words; or {class: description, …}
categories: []  # columns that look like numbers but are not
ignore: []  # columns to leave out
exclusive: false  # tell the policy that exactly one arm is right
shuffle: true  # false shows the rows in their own order

header: null  # null expects a header, and refuses one that looks like data
separator: null  # null finds commas, semicolons, tabs, bars or spaces
decimal: null  # null tells a point from a comma by the numbers
thousands: null
encoding: utf-8
skip_rows: 0  # lines above the header
sheet: null  # of a workbook that has several
