"""Looking for what should not have been written."""

import subprocess
from pathlib import Path


def holding(texts, *folders):
    """The files below these folders that hold any of the texts."""
    files = (file for folder in folders for file in Path(folder).rglob("*") if file.is_file())
    return [file for file in files if (data := file.read_bytes()) and any(text.encode() in data for text in texts)]


def git(folder, *words, **options):
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", *settings, *words], cwd=folder, check=True, capture_output=True, **options)
