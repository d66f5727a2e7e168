"""The `torchbandits-rank` command. Torch loads only once work starts, so `--help` is quick."""

from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from torchbandits.harness.configs import fast_imports, prepare_task, run_with_hydra
from torchbandits.harness.errors import one_line_errors


def main() -> None:
    with one_line_errors("torchbandits-rank", section="log"):
        run_with_hydra(task, "rank")


def task(config: DictConfig) -> None:
    prepare_task(config, HydraConfig.get())
    if OmegaConf.is_missing(config.log, "path"):
        raise ValueError("name the log, as in: torchbandits-rank log.path=decisions.csv")
    settings: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    with fast_imports():
        from torchbandits.data.logs import read_log
        from torchbandits.devices import pick_device
        from torchbandits.evaluation.ranking import rank_maps
        from torchbandits.harness.building import CHECKS, build_features
        from torchbandits.harness.reports.rank_report import RankReport, report_lift, wrapped

    seed, confidence = settings["seed"], settings["confidence"]
    CHECKS["seed"]("seed", seed)
    device = pick_device(settings["device"])
    log = read_log(**settings["log"])
    folder, lift = Path(HydraConfig.get().runtime.output_dir), ""
    if log.propensity is not None and settings["baseline"] is not None:
        lift = report_lift(log, settings["baseline"], confidence, folder)
        print(wrapped(lift), end="\n\n", flush=True)
    if log.context_names or not lift:
        features, steps = build_features(settings["features"], seed), settings["preparation"]
        ranking = rank_maps(
            log, features, confidence=confidence, seed=seed, device=device, preparation=steps
        )
        report = RankReport(log, ranking, settings)
        print(report.text(), end="\n\n", flush=True)
        report.save(folder, lift)
    else:
        print("The log has no context for maps to read, so none is ranked.\n")
    print(f"The figures and their numbers are in {folder}")
