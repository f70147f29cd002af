"""A tokenizer in which only templates can spell control tokens."""

import re
import secrets
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoTokenizer

from domain.deployment.source import CONFIG, FAST_TOKENIZER, SPECIAL_TOKENS, TOKENIZER_CONFIG
from domain.errors import UnusableModel
from gpu.model.architecture import load_config
from gpu.model.config import read_config, read_json

# Fine-tunes often add their role markers without flagging them as special.
_LOOKS_LIKE_CONTROL = re.compile(r"<\S+>|\[/?[A-Z_]+\]")
# transformers opens whatever path these hold, and replies would then spell out that file.
_PATH_KEYS = ("vocab", "merges", "init_inputs", "fast_tokenizer_files", "gguf_file")
# It also takes any of its own classes for a tokenizer, and lets that load the folder unguarded.
_TOKENIZER_CLASS = re.compile(r"\w*(Tokenizer(Fast)?|Backend)")


class Tokenizer:
    """`<|im_end|>` typed by a user is plain text; in a template it is one token.

    Every control token gets a secret second spelling, and its public one stops matching.
    `protect` respells a template before users' text is filled in, so the whole prompt is still
    tokenized in one piece, exactly as transformers would.
    """

    def __init__(self, folder: Path) -> None:
        settings = read_json(folder / TOKENIZER_CONFIG, missing_ok=True)
        _check_self_contained(folder, settings)
        # Many honest repos hold paths from their author's machine.
        no_paths = {key: None for key in settings if key.endswith("_file")}
        self._library = AutoTokenizer.from_pretrained(
            folder, config=load_config(folder), trust_remote_code=False, **no_paths
        )
        if not hasattr(self._library, "backend_tokenizer"):
            raise UnusableModel("The repo has no fast tokenizer.", "Add a tokenizer.json to it.")
        self._backend = tokenizers.Tokenizer.from_str(self._library.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self.base_size: int = self._backend.get_vocab_size(with_added_tokens=False)
        self.size: int = max(self._backend.get_vocab().values()) + 1
        self.eos: int | None = self._library.eos_token_id
        self.max_length: int = self._library.model_max_length

        wrapped = self._backend.encode("a")
        first = wrapped.special_tokens_mask.index(0)
        last = len(wrapped.ids) - wrapped.special_tokens_mask[::-1].index(0)
        self.opening: list[int] = wrapped.ids[:first]
        self.closing: list[int] = wrapped.ids[last:]

        added = self._backend.get_added_tokens_decoder()
        self._special_ids = {number for number, token in added.items() if token.special}
        self._secret = secrets.token_hex(8)
        self._aliases: dict[str, str] = {}
        self._real_ids: dict[int, int] = {}
        self._respell_control_tokens(added)
        self._control_ids = set(self._real_ids.values()) - {self._library.unk_token_id}
        spellings = sorted(self._aliases, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, spellings)) or "(?!)")

    def protect(self, template: str) -> str:
        return self._control.sub(lambda found: self._aliases[found[0]], template)

    def reveal(self, text: str) -> str:
        return re.sub(f"<{self._secret}:(\\d+)>", lambda found: self._spell(int(found[1])), text)

    def encode(self, text: str) -> list[int]:
        """The tokens of protected text, with none added."""
        ids = []
        for token in self._backend.encode(text, add_special_tokens=False).ids:
            if token in self._control_ids:  # A unigram model can reach one from plain text.
                for character in self._spell(token):
                    ids += self._backend.encode(character, add_special_tokens=False).ids
            else:
                ids.append(self._real_ids.get(token, token))
        return ids

    def encode_prompt(self, text: str) -> list[int]:
        """As `encode`, opened by the model's BOS token unless the text already is."""
        ids = self.encode(text)
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    def decode(self, ids: list[int]) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=False)
        return text

    def special_spellings(self, ids: list[int] | None = None) -> set[str]:
        """Of the special tokens among `ids`, or of all."""
        special = self._special_ids if ids is None else self._special_ids.intersection(ids)
        return {self._spell(token) for token in special}

    def render_chat(self, turns: list[tuple[str, str]], opening: bool) -> str | None:
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            text = self._library.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=opening
            )
        except MemoryError:
            raise
        except Exception:  # No template, or a sandboxed one that refuses these turns.
            return None
        return str(text)

    def _spell(self, token: int) -> str:
        return str(self._backend.id_to_token(token))

    def _respell_control_tokens(self, added: dict[int, tokenizers.AddedToken]) -> None:
        control = {
            number: token
            for number, token in added.items()
            if token.special or _LOOKS_LIKE_CONTROL.fullmatch(token.content)
        }
        aliases = {
            number: tokenizers.AddedToken(
                f"<{self._secret}:{number}>",
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for number, token in control.items()
        }
        self._backend.add_special_tokens([token.content for token in control.values()])
        self._backend.add_tokens(list(aliases.values()))
        self._backend.encode_special_tokens = True
        for number, alias in aliases.items():
            self._aliases[control[number].content] = alias.content
            self._real_ids[
                self._backend.encode(alias.content, add_special_tokens=False).ids[-1]
            ] = number


def _check_self_contained(folder: Path, settings: dict[str, Any]) -> None:
    """These are refused, not ignored, because vLLM reads the same files."""

    def refusal(name: str, key: str) -> UnusableModel:
        return UnusableModel(
            f"{name} sets {key} in a way that could load other files.",
            "Save the tokenizer again with save_pretrained().",
        )

    for key in filter(settings.get, _PATH_KEYS):
        raise refusal(TOKENIZER_CONFIG, key)
    special_tokens = read_json(folder / SPECIAL_TOKENS, missing_ok=True)
    for key, value in special_tokens.items():  # It overrides any setting.
        if value and not key.endswith(("_token", "_tokens", "_token_id")):
            raise refusal(SPECIAL_TOKENS, key)
    fast_tokenizer = read_json(folder / FAST_TOKENIZER, missing_ok=True)
    if isinstance(fast_tokenizer.get("model", {}).get("vocab"), str):
        raise refusal(FAST_TOKENIZER, "vocab")
    for name, fields in ((TOKENIZER_CONFIG, settings), (CONFIG, read_config(folder))):
        if (named := fields.get("tokenizer_class")) and not _TOKENIZER_CLASS.fullmatch(named):
            raise refusal(name, "tokenizer_class")
