"""The Space. Off ZeroGPU the decorator does nothing, and chunks run on this machine's best device."""

import spaces

import nanogpt.backends.zerogpu.unpatch  # noqa: F401  # first, before any module of ours can bind one of torch's fakes
from nanogpt.backends.zerogpu.backend import backend_for
from nanogpt.backends.zerogpu.worker import run_in_worker
from nanogpt.store.live import ChunkReport
from nanogpt.train.request import ChunkRequest
from nanogpt.web.page import build_page
from nanogpt.web.server import serve
from nanogpt.web.state import AppState


@spaces.GPU(duration=lambda request: request.seconds)
def train_chunk(request: ChunkRequest) -> ChunkReport:
    """Restore the run, take steps until the request is used up, and save before the GPU goes."""
    return run_in_worker(request)


app = AppState(backend_for(train_chunk))
demo = build_page(app)

if __name__ == "__main__":
    serve(demo, app)
