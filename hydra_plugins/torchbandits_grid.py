"""The sweeper of the `torchbandits` command. Hydra takes sweepers from this package only."""

from collections.abc import Sequence

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.types import Override


class GridSweeper(BasicSweeper):
    """Hydra's grid, in which a key applies only to the jobs whose config has it."""

    def split_arguments(
        self, overrides: list[Override], max_batch_size: int | None
    ) -> list[list[list[str]]]:
        # Every Hydra program imports this module, so the rest loads only when it is used.
        from torchbandits.harness.sweeps import plan_grid

        (grid,) = super().split_arguments(overrides, None)
        jobs = plan_grid(grid, self.config, self.hydra_context.config_loader)
        return list(self.split_overrides_to_chunks(jobs, max_batch_size))

    def validate_batch_is_legal(self, batch: Sequence[Sequence[str]]) -> None:
        """`plan_grid` has composed every job already."""
