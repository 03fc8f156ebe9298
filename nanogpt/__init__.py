"""Train a GPT on borrowed GPU time.

The public interface is the command line, the page's API routes and the checkpoint format.
The modules of this package are its inside, and may change.
"""

__version__ = "0.1.0"
