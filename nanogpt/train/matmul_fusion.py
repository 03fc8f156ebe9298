"""Has Inductor fuse the MLP's activation into the matmul before it, on a GPU.

The MLP's hidden state is up to four times as wide as the model. Unfused, it is written by a matmul, then read and
written again by the activation, in the forward pass and in the backward. Inductor's own Triton matmul can apply the
activation before it stores, but `max-autotune` finds that out by compiling some twenty tilings of every matmul, which
costs GPU time. This picks one tiling for those two matmuls, and leaves all others to cuBLAS.
"""

from typing import Any

from torch._inductor.choices import InductorChoices
from torch._inductor.select_algorithm import ExternKernelChoice
from torch._inductor.virtualized import V

MLP_RATIOS = (2.5, 4)  # of its hidden width to the model's, at least and at most
# It fits the 99 kB of shared memory that sm_120 gives a block, and spills no register.
TILING = {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 32, "num_stages": 3}


class FusedMLPChoices(InductorChoices):
    def uuid(self) -> str:
        """Part of the compiler's cache key."""
        return f"fused-mlp-{MLP_RATIOS}-{TILING}"

    def _finalize_template_configs(
        self, template_choices: dict[str, Any], kernel_inputs: Any, templates: list[Any], op_name: str, *more: Any
    ) -> list[Any]:
        choices = super()._finalize_template_configs(template_choices, kernel_inputs, templates, op_name, *more)
        cublas = [choice for choice in choices if isinstance(choice.template, ExternKernelChoice)]
        if op_name == "mm":
            _, outputs, inputs = kernel_inputs.mnk_hinted()
            is_qkv = any("split" in str(user.target) for user in V.graph.current_node.users)
            if not is_qkv and min(MLP_RATIOS) <= outputs / inputs <= max(MLP_RATIOS):
                tiled = [choice for choice in choices if TILING.items() <= choice.params.to_kwargs().items()]
                return tiled[:1] or cublas
        return cublas if op_name in ("mm", "addmm", "bmm", "baddbmm", "mm_plus_mm") else choices
