"""Fetches single files from the Hugging Face hub, through its own cache."""

import logging
from pathlib import Path

from huggingface_hub import errors, hf_hub_download
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from workbench.core.errors import WorkbenchError


def download(hub_id: str, file: str) -> Path:
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        with disable_progress_bars():
            return Path(hf_hub_download(hub_id, file))
    except Exception as error:  # The client lets its HTTP library's own errors through.
        raise WorkbenchError(f"cannot fetch {file} of {hub_id!r}: {_cause(error)}") from error


def download_if_there(hub_id: str, file: str) -> Path | None:
    try:
        return download(hub_id, file)
    except WorkbenchError:
        return None


def _cause(error: BaseException) -> str:
    status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return "the model is gated; accept its terms on the hub, then run 'hf auth login'"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return "the hub has no such file; check the id, or give a local folder"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (
        401,
        403,
        404,
    ):
        return (
            "there is no such model or folder, or it is private or gated; check the id, "
            "or run 'hf auth login'"
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return f"{error.strerror}; point HF_HOME at a folder with room that can be written"
    return "the hub cannot be reached and the file is not cached; go online, or give a local folder"
