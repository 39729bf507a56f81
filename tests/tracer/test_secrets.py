import pytest

from rollscope.tracer.secrets import mask, register_settings


@pytest.mark.parametrize(
    "name", ["api_key", "apiKey", "OPENAI_KEY", "HF_TOKEN", "auth_token", "db_password", "Authorization", "GITHUB_PAT"]
)
def test_a_credential_is_masked_in_settings_and_from_then_on(name):
    assert register_settings({"nested": [{name: "s3cret-value"}]}) == {"nested": [{name: "[masked]"}]}
    assert mask("got s3cret-value!") == "got [masked]!"


@pytest.mark.parametrize(
    "settings",
    [
        {"prompt_key": "long_prompt"},
        {"eos_token": "[END-OF-TEXT]"},
        {"image_token": "<|image_pad|>"},
        {"max_tokens": "100000000"},
        {"TOKENIZERS_PARALLELISM": "something"},
        {"url": "http://127.0.0.1:8000/retrieve?topk=10000000"},
    ],
)
def test_an_ordinary_setting_is_left_alone(settings):
    (value,) = settings.values()
    assert (register_settings(settings), mask(value)) == (settings, value)


def test_credentials_in_a_url():
    url = "https://me:pw@host.test/mcp?tavilyApiKey=tvly%2F12345678&page=2"
    assert register_settings(url) == "https://me:[masked]@host.test/mcp?tavilyApiKey=[masked]&page=2"
    assert mask("tvly/12345678 pw") == "[masked] pw"


@pytest.mark.parametrize(
    ("settings", "echo"),
    [
        ({"AUTH_HEADER": "Bearer abc123456"}, "abc123456"),
        ({"HEADERS": '{"Authorization": "Bearer abc123456"}'}, "abc123456"),
        ({"MYSQL_PASS": "abc/123456"}, "abc%2F123456"),
        ("http://alice:wonder@host.test", "YWxpY2U6d29uZGVy"),
    ],
)
def test_a_credential_is_masked_in_the_form_that_a_server_echoes(settings, echo):
    register_settings(settings)
    assert mask(echo) == "[masked]"
