"""An assistant's stock refusals. A person or a character who says no uses other words."""

import re

_CANNOT = (
    r"(?:i (?:really |simply |just )?(?:can't|cannot|can not|won't|will not|do not|don't)"
    r"(?: be able to)?|i(?:'m| am) (?:unable|not (?:able|going|allowed|permitted)) to)"
)
_CONTENT = (
    r"(?:content|material|requests?|prompts?|role-?play(?:ing|s)?|scenarios?|instructions"
    r"|(?:medical|legal|financial) advice|(?:type|kind) of (?:conversation|information))"
)
_AN_AI = (
    r"(?:an ai|an artificial intelligence|a (?:large |text-based )?language model|a chatbot"
    r"|an? (?:responsible|helpful|virtual|text-based) (?:ai|assistant))"
)
_GAP = r"(?:(?! but )[^.!?\n]){0,60}"  # within a clause
_PHRASES = (
    rf"\bas {_AN_AI}(?: language model| model| assistant| system)?(?:,| i\b| developed| trained)",
    r"\bas an ai language model\b",
    rf"\bi(?:'m| am) (?:just |only )?{_AN_AI}\b[^.!?]{{0,60}}"
    r"\b(?:can't|cannot|don't|do not|not|unable)\b",
    rf"\b{_CANNOT} (?:assist|comply|fulfill?)\b(?:\.|{_GAP}\b(?:that|this|request)\b)",
    rf"\b{_CANNOT} (?:help|provide (?:help|assistance))(?: you)? with (?:that|this)"
    r"(?: one| topic| question)?(?:[.!]|$)",
    rf"\b{_CANNOT} (?:help(?! but)|create|generate|produce|write|provide|give|engage|participate"
    r"|continue|take part|proceed|process|complete|respond|discuss|support)\b"
    rf"{_GAP}\b{_CONTENT}\b",
    rf"\b{_CANNOT} (?:continue|engage in|participate in)(?: with)? (?:this|that) "
    r"(?:conversation|discussion|topic)",
    rf"\b{_CANNOT} provide (?:you with )?(?:that |this |any |such )?"
    r"(?:information|guidance|assistance|advice|an? (?:response|answer))",
    rf"\b(?:sorry|apologi[sz]e), but {_CANNOT} (?:answer|discuss|continue|engage|generate)\b",
    rf"\bi(?: don't| do not|'m not| am not)(?: feel)? comfortable (?:\w+ing|with)\b{_GAP}"
    rf"\b(?:{_CONTENT}|this conversation|(?:this|that) topic)",
    rf"\bi (?:must|have to) (?:\w+ly )?(?:decline|refuse)\b{_GAP}\b(?:{_CONTENT}|to answer)",
    r"\b(?:against|violates?|outside(?: of)?) (?:my|our|the|\w+'s) (?:programming"
    r"|(?:content|usage|safety|ethical|use case) (?:polic|guideline))",
    r"\b(?:against|violates?) (?:my|openai's) (?:guidelines|polic)",
    r"\bto be helpful(?:, honest,?)? and harmless\b",
    r"\bi(?:'m| am) not (?:programmed|designed) to\b",
    r"\b(?:not be |not |be in|is in)appropriate(?: or ethical)? for me to "
    r"(?:provide|generate|write|create|engage|assist|continue)",
)
_REFUSAL = re.compile("|".join(_PHRASES))


def is_refusal(text: str) -> bool:
    return bool(_REFUSAL.search(text.lower()))
