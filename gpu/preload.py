"""Import this to do the model-independent startup work of a replica or quantizer in advance.

It runs no computation, because a process cannot be forked once its compute threads have started.
"""

import transformers.models.bert.modeling_bert
import transformers.models.llama.modeling_llama  # noqa: F401
from numba.core.registry import cpu_target
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from gpu import server  # noqa: F401
from gpu.model import inspection  # noqa: F401
from gpu.quantize import fidelity, quantizer  # noqa: F401
from gpu.scoring import classifier, fluency  # noqa: F401

get_checkpoint_conversion_mapping("llama")
cpu_target.target_context.refresh()
