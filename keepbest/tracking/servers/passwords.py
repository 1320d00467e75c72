"""The password of `keepbest up`'s servers, and the ticket that signs a browser in."""

import contextlib
import fcntl
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

from keepbest.errors import InputError
from keepbest.system.home import home, home_folder

USER = "keepbest-up"
SIGN_IN = "/keepbest-sign-in"  # At the top, since a browser offers a password below the folder that asked for it.


def new_credentials() -> str:
    return f"{USER}:{secrets.token_hex(24)}"


def credentials() -> str | None:
    """Those of the last `keepbest up`, as "user:password"."""
    try:
        return f"{USER}:{(home() / 'up/password').read_text()}"
    except OSError:
        return None


def renew_credentials() -> str:
    """While `up` was away, anyone could listen on its ports, and hear the old password from a forgotten page.

    A flow that is still running knows no other password, so then it stays.
    """
    with open(home_folder("up") / "in-use", "a") as use, contextlib.suppress(BlockingIOError):
        fcntl.flock(use, fcntl.LOCK_EX | fcntl.LOCK_NB)
        renew(home_folder("up") / "password")
    if not (found := credentials()):  # Somebody has deleted it.
        found = f"{USER}:{renew(home_folder('up') / 'password')}"
    return found


@contextlib.contextmanager
def lasting_credentials() -> Iterator[str | None]:
    """Meanwhile, they outlast a restart of `keepbest up`."""
    with open(home_folder("up") / "in-use", "a+") as use:
        fcntl.flock(use, fcntl.LOCK_SH)
        yield credentials()


def ticket_file() -> Path:
    return home_folder("up") / "ticket"


def link(url: str) -> str:
    """It holds no password, and works once, since a link ends up in a browser's history and on its command line."""
    return f"{url}{SIGN_IN}?ticket={ticket_file().read_text()}"


def signing_in(url: str, credentials: str) -> str:
    return url.replace("://", f"://{credentials}@") + SIGN_IN


def renew(file: Path) -> str:
    """Puts a new secret in a file that only this account can read."""
    secret = secrets.token_hex(24)
    try:
        descriptor, draft = tempfile.mkstemp(dir=file.parent)
        with open(descriptor, "w") as stream:
            if os.fstat(descriptor).st_mode & 0o077:
                os.unlink(draft)
                raise OSError(0, "its file system lets other accounts read every file")
            stream.write(secret)
        os.replace(draft, file)
    except OSError as error:
        raise InputError(
            f"Cannot keep a password in {file.parent}: {error.strerror}. Set KEEPBEST_HOME to another folder."
        ) from error
    return secret
