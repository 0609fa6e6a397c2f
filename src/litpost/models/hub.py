"""Uploads to the Hugging Face Hub, with the token that its client finds."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.utils import validate_repo_id

from litpost.errors import UsageError, require


@dataclass(frozen=True)
class HubRepository:
    name: str
    private: bool = True

    def __post_init__(self) -> None:
        try:
            validate_repo_id(self.name)
        except ValueError as error:
            raise UsageError(f"{self.name!r} cannot name a repository on the Hub: {error}") from error

    def upload(self, folder: Path, files: Sequence[str], branch: str = "main") -> None:
        """Sends only `files`, whatever else the folder holds."""
        api = HfApi()
        try:
            name = api.create_repo(self.name, private=self.private, exist_ok=True).repo_id
            require(
                not self.private or api.repo_info(name).private,
                "it exists and is public. Allow that with --public or private: false, or choose another name",
            )
            if branch != "main":
                api.create_branch(name, branch=branch, exist_ok=True)
            api.upload_folder(
                repo_id=name,
                folder_path=folder,
                revision=branch,
                allow_patterns=list(map(glob.escape, files)),
                # Transformers would load an earlier export's files in place of these.
                delete_patterns=["model*.safetensors*", "adapter_*", "config.json", "chat_template.jinja"],
            )
        except Exception as error:  # The client raises its own errors, its HTTP library's and the system's.
            reason = " ".join(str(error).split()).removesuffix(".")
            raise UsageError(
                f"The upload to {self.name} failed: {reason:.400}. The export is safe in {folder}."
            ) from error
