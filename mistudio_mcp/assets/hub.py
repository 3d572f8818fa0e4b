"""Downloads from the Hugging Face hub, with its failures put in words an agent can act on."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mistudio_mcp.errors import Refusal
from mistudio_mcp.evidence import describe_failure


@contextmanager
def hub_access(source: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise Refusal(
            f"{source} is gated. Accept its terms on huggingface.co, and set HF_TOKEN for the server."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise Refusal(f"{source} has no such revision. Leave `revision` out to use main.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise Refusal(
            f"{source!r} is neither in a readable folder nor on the hub. Check its spelling; "
            "a private repository needs HF_TOKEN."
        ) from error
    except (errors.EntryNotFoundError, errors.HfHubHTTPError, ConnectionError, FileNotFoundError) as error:
        raise Refusal(
            f"{source!r} is not in a readable folder, and could not be fetched from the hub or its local "
            f"cache. Check its spelling and the network. {describe_failure(error)}"
        ) from error


def download(repo: str, patterns: list[str], ignore: list[str], revision: str | None = None) -> Path:
    """The cache folder of a repository, in which the matching files are now present."""
    from huggingface_hub import snapshot_download

    with hub_access(repo):
        return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns, ignore_patterns=ignore))
