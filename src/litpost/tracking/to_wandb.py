"""A run in Weights & Biases."""

import os
import uuid
from pathlib import Path

from lightning.pytorch.loggers import Logger, WandbLogger
from lightning_utilities import module_available

from litpost.errors import require
from litpost.tracking.loggers import RunLogger
from litpost.tracking.provenance import write_code


class WandB(RunLogger):
    """A Weights & Biases run, which a resume continues. It needs the `wandb` extra, and `wandb login`.

    Args:
        project: On W&B.
        entity: The team or user. Defaults to your own.
        run_name: Defaults to the run folder's name.
        tags: For the run.
        offline: Only write to `logs/wandb`, for `wandb sync`.
        upload_code: Also store the files that git tracks, and their diff from the last commit.
    """

    def __init__(
        self,
        project: str = "litpost",
        entity: str | None = None,
        run_name: str | None = None,
        tags: list[str] | None = None,
        offline: bool = False,
        upload_code: bool = False,
    ) -> None:
        super().__init__()
        require(module_available("wandb"), "WandB needs the wandb package: pip install wandb")
        self.project, self.entity, self.run_name, self.tags = project, entity, run_name, tags
        self.offline, self.upload_code = offline, upload_code

    def build(self, folder: Path, step: int) -> Logger:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        note = folder / "wandb-run-id"
        if not (step and note.exists()):
            note.write_text(uuid.uuid4().hex[:12], encoding="utf-8")
        # The command line and the console may show a key.
        settings = wandb.Settings(
            save_code=False, disable_code=True, disable_git=True, x_disable_meta=True, console="off"
        )
        run = wandb.init(
            self.entity,
            self.project,
            dir=folder.absolute(),
            id=note.read_text(encoding="utf-8"),
            name=self.run_name or self.root.absolute().name,
            tags=self.tags,
            mode="offline" if self.offline else None,
            resume="allow",
            reinit="create_new",
            settings=settings,
        )
        run.define_metric("*", step_metric="trainer/global_step", step_sync=True)
        if self.upload_code:
            (code := folder / "code").mkdir(exist_ok=True)
            write_code(code)
            run.save(str(code.absolute() / "*"), base_path=str(folder.absolute()), policy="now")
        return WandbLogger(experiment=run)

    def finalize(self, status: str) -> None:
        run = self.experiment
        super().finalize(status)
        if run is not None:
            run.finish(exit_code=int(status != "success" and not self.was_stopped))
