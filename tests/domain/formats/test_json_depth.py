import json

import pytest

from domain.formats import json_depth


def test_depth_is_limited_and_width_is_not(monkeypatch):
    monkeypatch.setattr(json_depth, "MAX_DEPTH", 3)
    decode = json_depth.BoundedDecoder().decode
    wide = [{"a": [1], "b": "[[[["}] * 9
    assert decode(json.dumps(wide)) == wide
    with pytest.raises(RecursionError):
        decode('[{"a": [[]]}]')
