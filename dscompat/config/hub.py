"""The settings for uploading the trained model."""

from __future__ import annotations

from dataclasses import dataclass

from dscompat.config.fields import BaseConfig, setting


@dataclass(kw_only=True)
class HubSettings(BaseConfig):
    """The settings of the Hugging Face Hub."""

    push_to_hub: bool = setting(False, "Upload the model with a model card whenever it is saved to output_dir.")
    hub_model_id: str | None = setting(None, "Upload to this repository. The default is the name of output_dir.")
    hub_token: str | None = setting(None, "Authenticate with this token. The default is the stored login, or HF_TOKEN.")
    hub_private_repo: bool | None = setting(None, "Create a new repository as private.")
    hub_revision: str | None = setting(None, "Upload to this branch.")
