"""verl's real clients and managers in front of a scripted server."""

from verl.workers.rollout.replica import TokenOutput

from rollscope.integrations.verl import versions


def resuming_client_class():
    home = "verl.workers.rollout.llm_server"
    if versions.VERSION < (0, 9):
        home = "verl.experimental.fully_async_policy.fully_async_rollouter"
    return versions.load(f"{home}.FullyAsyncLLMServerClient")


class AbortingServer:
    """Aborts its first request after one token, and has new weights from then on."""

    def __init__(self):
        self.weights = 4

    async def generate(self, **_):
        stop_reason, fields = "aborted" if self.weights == 4 else "completed", {"global_steps": self.weights, "x": 1}
        self.weights = 5
        return TokenOutput(token_ids=[7], log_probs=[-1.0], stop_reason=stop_reason, extra_fields=fields)
