"""The public name of the token-by-token reader. See docs/findings.md."""

from rollscope.queries.conversation.trained_tokens import Origin, TrainedSequence, trained_sequences

__all__ = ["Origin", "TrainedSequence", "trained_sequences"]
