"""Downloads from the Hugging Face hub, with its failures put in words an agent can act on."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mistudio_mcp.errors import Refusal
from mistudio_mcp.graph.evidence import describe_failure

PROBE_SECONDS = 5


def is_reachable() -> bool:
    import httpx2
    from huggingface_hub import constants, get_session

    try:
        return (
            not constants.HF_HUB_OFFLINE
            and get_session().head(constants.ENDPOINT, timeout=PROBE_SECONDS).status_code < 502
        )
    except httpx2.HTTPError:
        return False


@contextmanager
def hub_access(source: str) -> Iterator[None]:
    """The hub's clients retry for minutes, or wait for good. Told that they are offline, they use their cache."""
    import httpx2
    from huggingface_hub import constants, errors

    was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, not is_reachable()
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
    except (
        errors.EntryNotFoundError,
        errors.HfHubHTTPError,
        httpx2.TransportError,
        ConnectionError,
        FileNotFoundError,
    ) as error:
        detail = "The hub cannot be reached." if constants.HF_HUB_OFFLINE else describe_failure(error)
        raise Refusal(
            f"{source!r} is not in a readable folder, and could not be fetched from the hub or its local "
            f"cache. Check its spelling and the network. {detail}"
        ) from error
    finally:
        constants.HF_HUB_OFFLINE = was_offline


def download(repo: str, patterns: list[str], ignore: list[str], revision: str | None = None) -> Path:
    """The cache folder of a repository, in which the matching files are now present."""
    from huggingface_hub import snapshot_download

    with hub_access(repo):
        return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns, ignore_patterns=ignore))
