"""Replies that stop before they are finished, judged by their text alone."""

import re

from domain.chat.defects.text import prose, word_set, words

# No English sentence ends with one of these.
_NEEDS_MORE = word_set(
    """a an the and or but nor because if unless although whereas whether than my your our their
    its every very i'm i'll i've i'd we're we'll we've we'd you're you'll you've you'd they're
    they'll they've it's that's there's he's she's what's let's"""
)
_OPEN_PUNCTUATION = re.compile(r"""(?:\w[,:]|\s[(\["&])\Z""")


def is_cut_off(text: str) -> bool:
    """Whether the ending cannot be meant. People often leave out the full stop, so that is fine."""
    if text.count("```") % 2:
        return True
    text = prose(text)
    tail = text[-40:]
    if not tail[-1:].isalpha():
        return bool(_OPEN_PUNCTUATION.search(tail))
    is_label = tail.endswith(" A")  # "plan A"
    return (words(tail)[-1] in _NEEDS_MORE and not is_label) or _is_left_open(text)


def _is_left_open(text: str) -> bool:
    """Whether the last line opens a quotation, an action or an aside, and does not close it."""
    line = text.rpartition("\n")[2]
    in_quotation = line.count('"') % 2 and re.search(r'(?<!\S)"\w[^"]*\Z', line)
    in_action = line.count("*") % 2 and re.search(r"(?<!\S)\*\w[^*]*\s[^*]*\Z", line[-500:])
    in_aside = re.search(r"(?<!\S)\(\w[^()]*\Z", line)
    return bool(in_quotation or in_action or in_aside)
