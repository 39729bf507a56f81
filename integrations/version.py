"""rollscope's version. Both distributions, `rollscope` and `rollscope-tracing`, read it from here."""

VERSION = "0.1.0"
