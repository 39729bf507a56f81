"""Reads a search server's reply, in the shapes that such servers use."""

import ast
import json
import re
from dataclasses import dataclass
from typing import Any

_HIT_LISTS = ("results", "organic", "organic_results", "items", "hits", "documents", "data", "web", "result")
_RATE_LIMITED = re.compile(
    r"rate.?limit(ed|s? (exceeded|reached|error))|too many requests|exceed\w* .{0,40}(limit|quota)"
    r"|(limit|quota) exceeded|(status|code|error|http)\D{0,12}429\b",
    re.IGNORECASE,
)
# A reply that is plain text and longer than this is content, even if it speaks of rate limits.
LONGEST_NOTICE = 300
LONGEST_LITERAL = 1 << 20  # `ast` needs hundreds of bytes for each one that it reads.


@dataclass(frozen=True)
class SearchReply:
    text: str  # for the model
    total_results: int = 0
    error: str | None = None


def is_rate_limit(error: str) -> bool:
    return bool(_RATE_LIMITED.search(error))


def read_reply(texts: list[str], structured: Any = None) -> SearchReply:
    """`texts` are the reply's text blocks. One that is not understood reaches the model as it is."""
    documents = [_parse(text) for text in texts if text.strip()]
    if structured is not None and (_hits(structured) is not None or _error(structured) or not documents):
        documents = [structured]

    parts, total = [], 0
    for document in documents:
        is_one_hit = isinstance(document, dict) and {"title", "url"} <= document.keys()
        hits = None if is_one_hit else _hits(document)
        # One of several blocks is a hit, whatever it says.
        error = None if is_one_hit or len(documents) > 1 else _error(document)
        if error and not hits:
            return SearchReply("", error=error)
        if hits is not None:
            if isinstance(document, dict) and document.get("answer"):
                parts.append(f"Answer: {document['answer']}")
            parts += [_format(number, hit) for number, hit in enumerate(hits, start=total + 1)]
            total += len(hits)
        elif isinstance(document, dict) and ("title" in document or "url" in document):  # one block for each hit
            total += 1
            parts.append(_format(total, document))
        else:
            parts.append(
                document if isinstance(document, str) else json.dumps(document, ensure_ascii=False, default=str)
            )
            total += _count_in_text(parts[-1])
    return SearchReply("\n\n".join(parts) or "No results.", total)


def _parse(text: str) -> Any:
    """JSON, or the Python repr that some servers send in its place, or else the text."""
    if text.lstrip().startswith(("{", "[")):
        for parser in (json.loads, ast.literal_eval) if len(text) < LONGEST_LITERAL else (json.loads,):
            try:
                parsed = parser(text.strip())
                json.dumps(parsed)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
            return parsed
    return text


def _hits(document: Any) -> list[Any] | None:
    if isinstance(document, dict):
        return next((hits for key in _HIT_LISTS if (hits := _hits(document.get(key))) is not None), None)
    return document if isinstance(document, list) else None


def _error(document: Any) -> str | None:
    if isinstance(document, str):
        is_notice = len(document) <= LONGEST_NOTICE and "Title:" not in document
        return (
            document
            if is_notice
            and (is_rate_limit(document) or re.match(r"(?i)([\w ]{0,20}(api|server|search|http) )?error:", document))
            else None
        )
    if not isinstance(document, dict):
        return None
    status = str(document.get("status_code") or document.get("status")).lower()
    detail = document.get("detail")
    is_explained = detail and _hits(document) is None
    failed = status in ("error", "failed") or re.fullmatch(r"[45]\d\d", status)
    if document.get("error") or is_explained or failed or is_rate_limit(f"{document.get('message')} {detail}"):
        return json.dumps(document, ensure_ascii=False)
    return None


def _format(number: int, hit: Any) -> str:
    if isinstance(hit, dict):
        body = next((hit[key] for key in ("content", "snippet", "description", "text", "body") if hit.get(key)), None)
        if body is not None or set(hit) <= {"title", "url", "link", "score"}:
            lines = (hit.get("title"), hit.get("url") or hit.get("link"), body)
            return f"[{number}] " + "\n".join(str(line) for line in lines if line)
    return f"[{number}] {hit if isinstance(hit, str) else json.dumps(hit, ensure_ascii=False)}"


def _count_in_text(text: str) -> int:
    """Tavily's own server lists hits as `Title:` lines under a heading."""
    is_empty = re.fullmatch(r"(?i)\s*(detailed results:|no (\w+ )?results.{0,80})\s*", text)
    return len(re.findall(r"(?m)^\W*Title:", text)) or int(not is_empty)
