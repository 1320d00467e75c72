"""The zip archive that `torch.save` writes. torch reads one without looking at its checksums."""

import zipfile
import zlib
from pathlib import Path

from keepbest.errors import InputError
from keepbest.interchange.expansion import check_expansion

_MAGIC = b"PK\x03\x04"  # torch goes by this too.


class DamagedFileError(InputError):
    """A file fails its own checksum."""


def check_archive(file: Path) -> None:
    """Any other kind of file passes, as it has no checksum."""
    with file.open("rb") as opened:
        if opened.read(len(_MAGIC)) != _MAGIC:
            return
        with zipfile.ZipFile(opened) as archive:
            members = archive.infolist()
            check_expansion(file, sum(member.file_size for member in members))
            # After `set_crc32_options(False)`, torch writes zero for every checksum.
            for member in members if any(member.CRC for member in members) else ():
                try:
                    with archive.open(member) as data:
                        while data.read(2**22):
                            pass
                except (zipfile.BadZipFile, zlib.error, EOFError) as error:
                    raise DamagedFileError(
                        f"{file} is damaged, as its own checksums show ({error}). Get another copy of it."
                    ) from None
