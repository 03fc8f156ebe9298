"""Builds driver.c, and gives the environment in which a process sees one of ZeroGPU's cards, or a T4."""

import re
import subprocess
import sysconfig
from pathlib import Path

PACKAGES = Path(sysconfig.get_path("purelib"))
CARDS = {
    "sm_120": {
        "NAME": "NVIDIA RTX PRO 6000 Blackwell Server Edition MIG 2g.48gb",
        "ARCH": 120,
        "MEMORY": 47 * 2**30,
        "PROCESSORS": 94,
        "THREADS": 1536,
        "SHARED_MEMORY": 99 * 2**10,
    },
    "sm_75": {
        "NAME": "Tesla T4",
        "ARCH": 75,
        "MEMORY": 14 * 2**30,
        "PROCESSORS": 40,
        "THREADS": 1024,
        "SHARED_MEMORY": 64 * 2**10,
    },
    "sm_90": {
        "NAME": "NVIDIA H200 MIG 3g.71gb",
        "ARCH": 90,
        "MEMORY": 69 * 2**30,
        "PROCESSORS": 60,
        "THREADS": 2048,
        "SHARED_MEMORY": 227 * 2**10,
    },
}


def build(folder):
    """Returns the library, named as the driver is."""
    toolkit = next(PACKAGES.glob("nvidia/cu*/lib/libcudart.so.*")).parents[1]
    headers = [f"-I{toolkit / 'include'}", f"-I{PACKAGES / 'triton/backends/nvidia/include'}"]
    source = Path(__file__).with_name("driver.c")
    libraries = [*toolkit.glob("lib/libcudart.so.*"), *toolkit.glob("lib/libcublas*.so.*")]
    names = set(re.findall(r" T (_*cu(?:da|blas)\w+)", _output("nm", "-D", *libraries)))
    names |= set(re.findall(r"CUresult\s+(cu\w+)\(", _output("cc", "-E", *headers, source)))
    rest = folder / "rest.c"
    rest.write_text("".join(map(_succeeding, sorted(names))))
    library = folder / "libcuda.so.1"
    options = ["-shared", "-fPIC", "-finstrument-functions", f"-Wl,-soname,{library.name},-Bsymbolic-functions"]
    _output("cc", *options, *headers, source, rest, "-o", library)
    return library


def environment(library, card, memory_taken=0):
    """`memory_taken` is in use by others, so that the card has less than it says."""
    facts = CARDS[card] | {"MEMORY_TAKEN": memory_taken}
    paths = dict.fromkeys(("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH"), str(library.parent))
    return {f"CARD_{name}": str(value) for name, value in facts.items()} | paths | {"LD_PRELOAD": str(library)}


def _succeeding(name):
    """A library registers its kernels as it is loaded, which does not initialise the driver."""
    is_registration = name.startswith(("__cudaRegister", "__cudaUnregister", "__cudaInitModule"))
    return f"__attribute__((weak{', no_instrument_function' * is_registration})) int {name}() {{ return 0; }}\n"


def _output(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
