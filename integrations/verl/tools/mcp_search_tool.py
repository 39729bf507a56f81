"""A search server's tool, such as Tavily's, as a verl tool."""

from typing import Any

import mcp_types
from verl.tools.schemas import ToolResponse

from rollscope.integrations.mcp import results
from rollscope.integrations.mcp.faults import Fault
from rollscope.integrations.mcp.search import SearchReply, is_rate_limit, read_reply
from rollscope.integrations.verl.tools.mcp_tool import Outcome, TracedMCPTool
from rollscope.tracer import ToolCall
from rollscope.tracer.secrets import mask


class TracedMCPSearchTool(TracedMCPTool):
    """Numbers the hits for the model. Its metrics are the raw reply, with the four that verl's search tool had."""

    def on_result(self, result: mcp_types.CallToolResult, arguments: Any, call: ToolCall) -> Outcome:
        credentials = self.client.server.credentials
        texts = [block.text for block in result.content if block.type == "text"]
        if result.is_error:
            reply = SearchReply("", error="\n".join(texts) or "The server marked the result as an error.")
        elif len(texts) < len(result.content):  # links or resources, which have a rendering of their own
            reply = SearchReply(results.render(result, credentials, with_images=False).text, len(result.content))
        else:
            reply = read_reply(texts, result.structured_content)

        text = reply.text
        if reply.error is not None:
            call.fail(reply.error)
            call.error_type = "tool_error"
            text = f"Error: the search failed: {credentials.mask(reply.error)[:200]}"
        metrics = _metrics(arguments, reply.total_results, reply.error)
        return ToolResponse(text=credentials.mask(text)), 0.0, metrics | results.dump(result)

    def on_fault(self, fault: Fault, arguments: Any) -> Outcome:
        response, reward, metrics = super().on_fault(fault, arguments)
        return response, reward, _metrics(arguments, 0, str(fault)) | metrics


def _metrics(arguments: Any, total_results: int, error: str | None) -> dict[str, Any]:
    given = arguments.items() if isinstance(arguments, dict) else ()
    queries = next((value for key, value in given if key.startswith("quer") and isinstance(value, list)), [None])
    return {
        "query_count": len(queries),
        "status": "success" if error is None else "rate_limited" if is_rate_limit(error) else "error",
        "total_results": total_results,
        "api_request_error": error and mask(error),
    }
