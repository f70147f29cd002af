"""Real chat templates, from the packages that `scripts/setup dev` unpacks beside the others."""

import json
import os
import subprocess
import sys
from pathlib import Path

PACKAGES = Path(sys.prefix, "chat-templates")

# In a process of its own, because transformers behaves differently if it finds mistral_common.
_GENERATE = """
import json
from mistral_common.integrations.chat_templates import template_generator as mistral

options = {
    "v1 spm": {}, "v2 spm": {}, "v3 spm": {}, "v3": {}, "v7 spm": {}, "v7": {"image_support": True},
    "v11": {"plain_thinking_support": True}, "v13": {"thinking_support": True},
    "v15": {"reasoning_effort_values": ("none", "high"), "reasoning_effort_default": "none"},
}
print(json.dumps({
    f"Mistral {name}": mistral.build_chat_template(mistral.TemplateConfig(
        mistral.TokenizerVersion(name.split()[0]), spm="spm" in name, **more
    ))
    for name, more in options.items()
}))
"""


def real_templates():
    """The templates that trl ships, and Mistral's for each version of its tokenizer, by name."""
    environment = os.environ | {"PYTHONPATH": str(PACKAGES)}
    generated = subprocess.check_output([sys.executable, "-c", _GENERATE], env=environment)
    files = sorted((PACKAGES / "trl").rglob("*.jinja"))
    return {file.stem: file.read_text("utf-8") for file in files} | json.loads(generated)
