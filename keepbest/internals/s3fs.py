"""s3fs's private names."""

from typing import Any


async def call(fs: Any, method: str, **arguments: Any) -> Any:
    """One request, from within the event loop. The public `call_s3` blocks, and so cannot be used there."""
    return await fs._call_s3(method, **arguments)


def client_options(fs: Any) -> dict[str, Any]:
    """What s3fs configures its own client with. The public `config_kwargs` lacks the defaults that it adds."""
    return fs._prepare_config_kwargs()  # type: ignore[no-any-return]
