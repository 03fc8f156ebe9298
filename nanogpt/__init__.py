"""Train a GPT on borrowed GPU time. `Run` is the Python interface; the modules of this package may change."""

from typing import TYPE_CHECKING

from nanogpt.errors import UserError

__all__ = ["Run", "UserError", "__version__"]
__version__ = "0.3.0"

if TYPE_CHECKING:
    from nanogpt.api import Run
else:

    def __getattr__(name: str) -> type:  # imported on first use, so that `nanogpt --help` stays fast
        if name != "Run":
            raise AttributeError(f"module 'nanogpt' has no attribute {name!r}")
        from nanogpt.api import Run

        return Run
