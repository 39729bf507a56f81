"""Loads the tokenizers that a run keeps."""

import functools
from pathlib import Path

from rollscope.queries.store import Store
from rollscope.tracer.tokens.vocabulary import Vocabulary


def load_vocabulary(store: Store, run: str, digest: str | None) -> Vocabulary | None:
    is_digest = digest is not None and digest.isalnum()
    return _read_vocabulary(store.runs[run].directory.asset("tokenizers", str(digest))) if is_digest else None


@functools.lru_cache(maxsize=4)
def _read_vocabulary(path: Path) -> Vocabulary | None:
    try:
        return _parse(path.read_text(encoding="utf-8"))
    except Exception:  # `tokenizers` raises the bare class for a file that it cannot parse.
        return None


_parse = functools.lru_cache(maxsize=4)(Vocabulary)  # The runs of a sweep each keep a copy of one tokenizer.
