"""`litpost export`."""

import argparse
from pathlib import Path

from litpost.errors import require, require_local


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="litpost export", description="Write a run or a checkpoint as a model for plain Transformers."
    )
    parser.add_argument("source", metavar="RUN_OR_CHECKPOINT", help="a run folder, for its newest checkpoint")
    parser.add_argument("folder", metavar="FOLDER", help="where to write the model")
    parser.add_argument("--best", action="store_true", help="take the run's best checkpoint")
    parser.add_argument("--adapter", action="store_true", help="write only the LoRA adapter, for peft")
    parser.add_argument("--base", metavar="MODEL", help="the starting model, if it has moved and is needed")
    parser.add_argument("--hub-repo", metavar="NAME", help="also upload to this repository on the Hub")
    parser.add_argument("--public", action="store_true", help="let that repository be public")
    options = parser.parse_args(arguments[1:])
    require(options.hub_repo or not options.public, "--public cannot apply without --hub-repo.")
    require_local(options.source)
    require_local(options.folder)
    source, folder = Path(options.source).expanduser(), Path(options.folder).expanduser()
    require(source.exists(), f"There is no run or checkpoint at {source}.")
    is_anothers = any(folder.glob("*.safetensors")) or any(folder.glob("config.*"))
    require(
        not is_anothers or (folder / "training.json").exists(),
        f"{folder} holds a model or a run that is not an export of litpost. Choose another folder.",
    )

    from litpost.checkpoints.blueprint import export_checkpoint
    from litpost.checkpoints.choice import checkpoint_to_export
    from litpost.models.hub import HubRepository

    repository = options.hub_repo and HubRepository(options.hub_repo, private=not options.public)
    checkpoint = checkpoint_to_export(source, options.best)
    files = export_checkpoint(checkpoint, folder, not options.adapter, options.base)
    print(f"Exported {checkpoint} to {folder}")
    if repository:
        repository.upload(folder, files)
        print(f"Uploaded it to {repository.name}")
