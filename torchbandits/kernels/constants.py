"""Numbers that the torch code and the kernels of stacking share. Importing them loads no Numba."""

# Gaussian processes: the shapes of their covariance functions, and their dictionaries.
LINEAR, GAUSSIAN, LAPLACE = range(3)
NUGGET = 2e-3  # noise on a dictionary's rows, which keeps its factor well conditioned
FREE_SHARE = 0.3  # of a dictionary, which any new row may enter
SURPRISE_SHARE = 0.5  # more of it, for each deviation of the noise in the row's error

# The entries of `Tally.overall`, and of `Tally.by_arm`.
CENTRE, REACH, SQUARES, COUNT, CLOCK, PAID, TOTAL, CHANGED, TRENDS = range(9)
PULLS, WINS, LAST, OWN_SQUARES, WITHHELD, TRIAL = range(6)
# The entries of `Tally.facts`.
BINARY, PER_ARM, EXCLUSIVE, KNOWN_NOISE, EXPLORATION, MANY_ARMS = range(6)

# Outliers.
CLIP = 3.0  # times the largest deviation so far
TRIAL_PLAYS = 100  # for which an arm is credited with what was clipped off its reward

# Drift.
MEMORIES = (32.0, 128.0, 512.0, 2048.0)  # of the running sums of errors, in rounds
SLACK = 0.05  # deviations of the noise, by which rewards may fall short without an alarm
ALARM = 5.5  # standard errors

# Exploration.
UNPAID = 1.5  # times the spread, for an arm that has never paid
PATIENCE = 3.0  # times the number of arms: the plays after which such an arm loses its favour
SKEW, UNVARIED_SKEW = 0.75, 3.5  # of the term for real rewards that are rare and large
MOST_RIVALS = 16.0  # where arms share their features, they count as at most this many
DISCOVERY, DISCOVERY_AMONG_MANY = 0.15, 0.4  # for an arm with few wins, where exactly one is right
RARE = 0.25  # the mean reward below which a click's variance starts to follow its chance
BOUND = 2.0  # deviations, to either side of a score
