"""NIXL's exception types. Each one's text is NIXL's status, which vLLM looks for, and then the cause."""


class NixlError(Exception):
    status = "NIXL_ERR_UNKNOWN"

    def __str__(self) -> str:
        return f"{self.status}: {super().__str__()}"


class nixlBackendError(NixlError):
    """fabricci refused or failed. A common cause is memory that was deregistered under a transfer."""

    status = "NIXL_ERR_BACKEND"


class nixlCancelledError(NixlError):
    """The transfer was released while it ran."""

    status = "NIXL_ERR_CANCELED"


class nixlInvalidParamError(NixlError):
    status = "NIXL_ERR_INVALID_PARAM"


class nixlMismatchError(NixlError):
    """Metadata or serialized descriptors are damaged, or come from another library."""

    status = "NIXL_ERR_MISMATCH"


class nixlNoTelemetryError(NixlError):
    """Never raised, since every transfer has telemetry."""

    status = "NIXL_ERR_NO_TELEMETRY"


class nixlNotAllowedError(NixlError):
    """The metadata is of an agent that a later one of its name has replaced, or the agent is a parent process's."""

    status = "NIXL_ERR_NOT_ALLOWED"


class nixlNotFoundError(NixlError):
    """The agent is unknown, or the memory is not registered."""

    status = "NIXL_ERR_NOT_FOUND"


class nixlNotPostedError(NixlError):
    status = "NIXL_ERR_NOT_POSTED"


class nixlNotSupportedError(NixlError):
    status = "NIXL_ERR_NOT_SUPPORTED"


class nixlRemoteDisconnectError(NixlError):
    """The peer is dead, silent or out of reach, or it has another key."""

    status = "NIXL_ERR_REMOTE_DISCONNECT"


class nixlRepostActiveError(NixlError):
    status = "NIXL_ERR_REPOST_ACTIVE"


class nixlUnknownError(NixlError):
    """Never raised."""
