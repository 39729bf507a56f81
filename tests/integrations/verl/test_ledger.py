import re

from hypothesis import given
from hypothesis import strategies as st

from rollscope.integrations.verl.ledger import find_blocks


@given(st.lists(st.sampled_from(["<tool_call>", "</tool_call>", "{}", "\n", "<tool", "x"])).map("".join))
def test_blocks_are_those_of_verls_pattern_plus_an_unclosed_one(text):
    blocks = find_blocks(text, "<tool_call>", "</tool_call>")
    assert [block.body for block in blocks if block.is_closed] == re.findall("(?s)<tool_call>(.*?)</tool_call>", text)
    assert any(not block.is_closed for block in blocks) == (text.rfind("<tool_call>") > text.rfind("</tool_call>"))
