"""Arguments that several commands share."""

from typing import Annotated

from cyclopts import Parameter

Ref = Annotated[
    str,
    Parameter(
        help="Which checkpoint: digits@best, digits/first@latest, digits/first@step=120, digits@champion, or a URI."
    ),
]
Storage = Annotated[
    str | None,
    Parameter(help="A folder, or an s3://, az:// or gs:// URI. Default: $KEEPBEST_STORAGE, else $KEEPBEST_HOME/store."),
]
Json = Annotated[bool, Parameter(help="Print one JSON value, and nothing else, on standard output.")]
ConfigOption = Annotated[
    str | None, Parameter(help="A config whose block for this command to use, in place of the run's own.")
]
Inline = Annotated[bool, Parameter(help="Run in this process, with no Prefect or Ray. Debuggers and profilers work.")]
DryRun = Annotated[bool, Parameter(help="Say what would be done, and change nothing.")]
Yes = Annotated[bool, Parameter(help="Do not ask first.")]
