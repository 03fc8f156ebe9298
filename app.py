"""The Space. Off ZeroGPU the decorator does nothing, and jobs run on this machine's best device."""

import spaces

import nanogpt.backends.zerogpu.unpatch  # noqa: F401  # first, before any module of ours can bind one of torch's fakes
from nanogpt.backends.zerogpu.backend import backend_for, run_in_worker
from nanogpt.store.live import Report
from nanogpt.train.job import Job
from nanogpt.web.page import Page


@spaces.GPU(duration=lambda job: job.seconds)
def on_gpu(job: Job) -> Report:
    """Do one job, and save before the GPU goes. Most are chunks: restore the run, and take steps."""
    return run_in_worker(job)


page = Page(backend_for(on_gpu))
demo = page.blocks

if __name__ == "__main__":
    page.serve()
