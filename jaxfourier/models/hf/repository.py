"""Finds the files of a model in a local folder or on the Hugging Face hub."""

import json
import os
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import http_backoff

from jaxfourier.errors import InputError, suggestion

_NAME_HINT = "Give a model folder, or a name such as openai-community/gpt2."
MERGE_ADAPTER = (
    "Merge it into its base model, and give that new folder:\n"
    "  model = peft.AutoPeftModelForCausalLM.from_pretrained(ADAPTER)\n"
    "  model.merge_and_unload().save_pretrained(FOLDER)\n"
    "  transformers.AutoTokenizer.from_pretrained(BASE).save_pretrained(FOLDER)"
)

Answer = TypeVar("Answer")


class _HubUnreachable(InputError):
    pass


class Repository:
    """The files of one model at one revision, in a local folder or on the hub."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision
        self.is_reachable = True

    @cached_property
    def folder(self) -> Path | None:
        """Return the model's local folder, or None if the model is on the hub.

        The revisions of a local model are its subfolders.
        """
        folder = Path(os.path.expanduser(self.name))
        if not os.path.isdir(folder):
            return None
        if self.revision and not os.path.isdir(folder / self.revision):
            revisions = sorted(path.parent.name for path in folder.glob("*/config.json"))
            raise InputError(
                f"{self.name} is a folder, so a revision is a model folder in it. "
                + (suggestion(self.revision, revisions) if revisions else "It has none.")
            )
        return folder / (self.revision or "")

    @property
    def address(self) -> dict[str, Any]:
        """Return the arguments that identify the model to transformers' `from_pretrained`."""
        hub = {"pretrained_model_name_or_path": self.name, "revision": self.revision}
        return {"pretrained_model_name_or_path": str(self.folder)} if self.folder else hub

    def find(self, filename: str, optional: bool = False) -> Path | None:
        """Return the local path of a file, or None if the model has no such file.

        A file on the hub is downloaded. If the hub cannot be reached, an `optional` file that is
        not cached counts as absent.
        """
        if self.folder:
            return self.folder / filename if (self.folder / filename).is_file() else None
        if optional and not self.is_reachable:
            cached = try_to_load_from_cache(self.name, filename, revision=self.revision)
            return Path(cached) if isinstance(cached, str) else None
        try:
            return self._download(filename, optional)
        except _HubUnreachable:
            if not optional:
                raise
            self.is_reachable = False
            return None

    def has(self, filename: str) -> bool:
        """Return whether the model has this file, without downloading it.

        Args:
            filename: The file's name within the model.

        Returns:
            True if the file is in the model's folder, in the cache or on the hub.

        Raises:
            InputError: If the hub cannot be reached, or refuses access to the model.
        """
        if self.folder:
            return self.find(filename) is not None

        def look_up() -> object:
            cached = try_to_load_from_cache(self.name, filename, revision=self.revision)
            if isinstance(cached, str):
                return cached
            return get_hf_file_metadata(hf_hub_url(self.name, filename, revision=self.revision))

        return self._ask_hub(filename, look_up, optional=False) is not None

    def config(self) -> dict[str, Any]:
        """Return the content of config.json. Raise an InputError if the model holds an adapter."""
        path = self.find("config.json")
        # Refuse an adapter even next to full weights, since transformers would apply it to them.
        if self.find("adapter_config.json", optional=True):
            raise InputError(f"{self.name} holds an adapter, such as LoRA. {MERGE_ADAPTER}")
        if path is None:
            raise InputError(f"{self.name} has no config.json, so it is not a Hugging Face model.")
        return read_json(path)

    def _download(self, filename: str, optional: bool) -> Path | None:
        def download() -> Path:
            return Path(hf_hub_download(self.name, filename, revision=self.revision))

        return self._ask_hub(filename, download, optional)

    def _ask_hub(
        self, filename: str, request: Callable[[], Answer], optional: bool
    ) -> Answer | None:
        """Return the answer to a request for a file, or None if the model has no such file."""
        if os.path.isfile(os.path.expanduser(self.name)):
            raise InputError(f"{self.name} is a file. {_NAME_HINT}")
        cached = None
        try:
            cached = try_to_load_from_cache(self.name, filename, revision=self.revision)
            if not isinstance(cached, str):
                _require_answer(constants.ENDPOINT)
            return request()
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except hub_errors.GatedRepoError as error:
            raise InputError(
                f"{self.name} is gated. Accept its terms on Hugging Face, then run `hf auth login` "
                "or set HF_TOKEN. Open models, such as EleutherAI/pythia-70m, need neither."
            ) from error
        except hub_errors.RevisionNotFoundError as error:
            raise InputError(self._explain_missing_revision()) from error
        except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
            raise InputError(
                f"Unknown model {self.name!r}: there is no such folder, and no such public model "
                f"on Hugging Face. {_NAME_HINT}"
            ) from error
        except Exception as error:  # Transport errors vary with the hub client's HTTP library.
            if cached is not None and not isinstance(cached, str):
                return None  # The cache remembers that the model has no such file.
            cause = error.__cause__ or error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if status not in (401, 403, 404):
                raise _HubUnreachable(self._explain_failure(filename, cause)) from error
            # A mirror's refusal does not say whether the model, revision or file is missing.
            if not self._has_config(self.revision):
                raise InputError(self._explain_refusal(filename, status)) from error
            if status == 404 or optional:
                return None
            raise InputError(
                f"Hugging Face answered {status} for {self._describe_file(filename)} of "
                f"{self.name}, though it has that model. Check your access to it."
            ) from error

    def _has_config(self, revision: str | None) -> bool:
        try:
            get_hf_file_metadata(hf_hub_url(self.name, "config.json", revision=revision))
        except Exception:
            return False
        return True

    def _describe_file(self, filename: str) -> str:
        return f"{filename} at revision {self.revision!r}" if self.revision else filename

    def _explain_missing_revision(self) -> str:
        return (
            f"{self.name} has no revision {self.revision!r} at {constants.ENDPOINT}. "
            "Give a branch, a tag or a commit of it, or none."
        )

    def _explain_refusal(self, filename: str, status: int) -> str:
        if self.revision and self._has_config(None):
            return self._explain_missing_revision()
        return (
            f"Unknown or unavailable model {self.name!r}: there is no such folder, and "
            f"Hugging Face answered {status} for its {self._describe_file(filename)}. {_NAME_HINT}"
        )

    def _explain_failure(self, filename: str, cause: BaseException) -> str:
        reason = str(cause).partition("\n")[0] or type(cause).__name__
        return (
            f"{self.name} is not a folder, its {self._describe_file(filename)} is not cached, and "
            f"it cannot be downloaded from Hugging Face ({reason}). Check the network connection, "
            "or give a local model folder. The smoke preset needs no network."
        )


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as JSON: {error}.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object.")
    return content


@cache
def _require_answer(endpoint: str) -> None:
    """Check that the hub responds, in at most two attempts.

    The hub's own client retries for much longer, which makes sense only once the hub has responded.
    """
    http_backoff(
        "HEAD",
        endpoint,
        max_retries=1,
        base_wait_time=0.5,
        retry_on_status_codes=(),
        timeout=constants.HF_HUB_ETAG_TIMEOUT / 2,
    )
