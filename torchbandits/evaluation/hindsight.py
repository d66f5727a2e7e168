"""What each feature map would have lost on its own: the yardstick when no map is the true one."""

import copy

import torch
from torch import Tensor

from torchbandits.environments.base import Environment
from torchbandits.evaluation.loop import Simulation
from torchbandits.features.maps.learned import feeds_a_network
from torchbandits.policies import SingleAgent
from torchbandits.policies.defaults import EstimatorFactory
from torchbandits.policies.exploration import Exploration


class Hindsight:
    """Plays each map alone on a job's problems, to find the best single map.

    Build it before `environment`'s first round, to which it winds the environment back.
    """

    def __init__(
        self,
        environment: Environment,
        estimator: EstimatorFactory | None = None,
        exploration: Exploration | None = None,
        delay: int = 0,
        batch: int = 1,
    ) -> None:
        self.timing = delay, batch
        self.environment, self.estimator, self.exploration = environment, estimator, exploration
        self.start = copy.deepcopy(environment.state_dict())
        self.names = [n for n in environment.problem.layout.names if not feeds_a_network(n)]

    def regrets(self, rounds: int, device: torch.device | str = "cpu") -> Tensor:
        """Of one agent on each map, with the same problems and noise, `[runs, models]`."""
        problem, regrets = self.environment.problem, []
        for name in self.names:
            self.environment.load_state_dict(self.start)
            agent = SingleAgent(problem, self.estimator, self.exploration, name)
            simulation = Simulation(agent, self.environment, *self.timing)
            regrets.append(simulation.to(device).play(rounds))
        return torch.stack(regrets, -1)
