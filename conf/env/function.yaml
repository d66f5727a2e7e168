# A reward function of a context and an action, each uniform on [−1, 1]. It takes your `features`.
_target_: torchbandits.environments.Function
# linear, quadratic, cosine or network. Yours is {_target_: my.Module}, or for a plain function
# {_target_: my.reward, _partial_: true}.
function: quadratic
context_dim: 4
action_dim: 4
actions: 10       # how many are on offer; or box, for all of [−1, 1]^action_dim
noise: 0.1
reward: gaussian  # or bernoulli, with the function's value as the logit
redraw: true      # false offers the same actions in every round
optimum: offered  # or box: regret against the best action in the box, as actions=box always has
candidates: 64    # with actions=box, the actions that a round proposes
steps: 3          # and the steps of gradient ascent on each agent's score
